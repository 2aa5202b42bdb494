// Runs two models at the same time. Each takes a file of raw float32 values, and its scores go to another.
//
//     two_models organs.in organs.out lesions.in lesions.out
#include <fstream>
#include <future>
#include <iostream>
#include <numeric>

#include "lesions.h"
#include "organs.h"

static void score(const voxc::Model &model, const std::string &from, const std::string &to) {
    voxc::Shape shape = model.input_shape(); // a model with open sizes takes others too
    std::vector<float> voxels(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>()));
    std::ifstream input(from, std::ios::binary);
    if (!input.read(reinterpret_cast<char *>(voxels.data()), voxels.size() * sizeof(float)) || input.peek() != EOF)
        throw std::runtime_error(from + " does not hold " + std::to_string(voxels.size()) + " float32 values");

    voxc::Output scores = model({voxels, shape});

    std::ofstream output(to, std::ios::binary);
    if (!output.write(reinterpret_cast<const char *>(scores.data<float>()), scores.size() * sizeof(float)).flush())
        throw std::runtime_error("cannot write " + to);
}

int main(int count, char **arguments) try {
    if (count != 5) throw std::runtime_error("usage: two_models ORGANS_IN ORGANS_OUT LESIONS_IN LESIONS_OUT");
    organs::Model organs(2); // threads
    lesions::Model lesions(2);
    auto first = std::async(std::launch::async, [&] { score(organs, arguments[1], arguments[2]); });
    score(lesions, arguments[3], arguments[4]);
    first.get();
} catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
