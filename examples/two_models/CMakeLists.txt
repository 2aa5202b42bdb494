# Two models in one C++ program.
#
#     voxc export organs.voxc models --name organs
#     voxc export lesions.voxc models --name lesions
#     cmake -S examples/two_models -B build -DCMAKE_PREFIX_PATH="$PWD/models"
#     cmake --build build
#     cmake --install build --prefix app      # a folder that runs wherever it is moved
cmake_minimum_required(VERSION 3.16)
project(two_models CXX)

find_package(organs REQUIRED)
find_package(lesions REQUIRED)

add_executable(two_models main.cpp)
target_link_libraries(two_models PRIVATE organs::organs lesions::lesions)

# A model's libraries and weights lie beside the program.
organs_deploy(two_models)
lesions_deploy(two_models)
install(TARGETS two_models DESTINATION .)
install(FILES ${organs_FILES} ${lesions_FILES} DESTINATION .)
