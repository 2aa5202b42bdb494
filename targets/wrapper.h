/* The loader, for C++17. */
#if defined(__cplusplus) && !defined(VOXC_WRAPPER_H)
#define VOXC_WRAPPER_H

#include <algorithm>
#include <filesystem>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

namespace voxc {

struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

using Shape = std::vector<int64_t>;
using Memory = std::unique_ptr<void, void (*)(void *)>;

template <class T> constexpr DLDataType dtype_of() {
    static_assert(std::is_arithmetic_v<T>, "give the dtype of any other element yourself");
    constexpr auto integer = std::is_same_v<T, bool> ? kDLBool : std::is_signed_v<T> ? kDLInt : kDLUInt;
    return {uint8_t(std::is_floating_point_v<T> ? kDLFloat : integer), uint8_t(8 * sizeof(T)), 1};
}

/* A row-major array that stays the caller's. */
class Input {
  public:
    Input(const void *data, DLDataType dtype, Shape shape) : data_(data), dtype_(dtype), shape_(std::move(shape)) {}
    template <class T> Input(const T *data, Shape shape) : Input(data, dtype_of<T>(), std::move(shape)) {}
    template <class T> Input(const std::vector<T> &values, Shape shape) : Input(values.data(), std::move(shape)) {
        DLTensor whole = tensor();
        if (voxc_elements(&whole) != values.size()) throw Error("an input's values do not fill its shape");
    }

    DLTensor tensor() const {
        int64_t *shape = const_cast<int64_t *>(shape_.data());
        return {const_cast<void *>(data_), {kDLCPU, 0}, int32_t(shape_.size()), dtype_, shape, nullptr, 0};
    }

  private:
    const void *data_;
    DLDataType dtype_;
    Shape shape_;
};

/* A row-major array that owns its memory. */
class Output {
  public:
    explicit Output(const DLTensor &like)
        : shape_(like.shape, like.shape + like.ndim), dtype_(like.dtype), size_(voxc_elements(&like)),
          memory_(voxc_allocate(voxc_tensor_bytes(&like)), voxc_free) {
        if (!memory_) throw std::bad_alloc();
    }

    const Shape &shape() const { return shape_; }
    DLDataType dtype() const { return dtype_; }
    size_t size() const { return size_; }
    const void *bytes() const { return memory_.get(); }
    template <class T> const T *data() const {
        constexpr DLDataType asked = dtype_of<T>();
        if (asked.code != dtype_.code || asked.bits != dtype_.bits) throw Error("the output has another dtype");
        return static_cast<const T *>(bytes());
    }
    operator Input() const { return {bytes(), dtype_, shape_}; }

  private:
    Shape shape_;
    DLDataType dtype_;
    size_t size_;
    Memory memory_;
};

inline std::filesystem::path program_folder() {
#if defined(_WIN32)
    wchar_t path[VOXC_LONGEST_PATH] = L"";
    GetModuleFileNameW(nullptr, path, VOXC_LONGEST_PATH);
#elif defined(__APPLE__)
    char path[VOXC_LONGEST_PATH] = "";
    uint32_t size = sizeof path;
    _NSGetExecutablePath(path, &size);
#else
    const char *path = "/proc/self/exe";
#endif
    return std::filesystem::canonical(path).parent_path();
}

/* Several threads may call one model at once. */
class Model {
  public:
    Model(const VoxcExport *exported, int threads, const std::filesystem::path &folder) {
        VoxcError error;
        auto path = folder.u8string();
        int count = threads ? threads : std::max(int(std::thread::hardware_concurrency()), 1);
        model_ = voxc_open_model(exported, reinterpret_cast<const char *>(path.c_str()), count, &error);
        if (!model_) throw Error(error.message);
    }
    Model(const Model &) = delete;
    Model &operator=(const Model &) = delete;
    ~Model() {
        for (VoxcWorkspace &workspace : idle_) voxc_free(workspace.memory);
        voxc_close_model(model_);
    }

    /* With open sizes, the typical one. */
    Shape input_shape(size_t index = 0) const {
        if (index >= size_t(model_->description->input_count)) throw Error("the model has fewer inputs");
        const DLTensor &input = model_->description->inputs[index];
        return Shape(input.shape, input.shape + input.ndim);
    }

    std::vector<Output> run(const std::vector<Input> &inputs) const {
        if (int64_t count = model_->description->input_count; int64_t(inputs.size()) != count)
            throw Error("the model takes " + std::to_string(count) + " input(s)");
        VoxcError error;
        std::vector<DLTensor> given, results;
        for (const Input &input : inputs) given.push_back(input.tensor());
        Memory sized(voxc_describe_fold(model_, model_->folds, given.data(), &error), voxc_free);
        if (!sized) throw Error(error.message);
        auto description = static_cast<const VoxcDescription *>(sized.get());
        std::vector<Output> outputs(description->outputs, description->outputs + description->output_count);
        std::vector<Input> views(outputs.begin(), outputs.end());
        for (const Input &view : views) results.push_back(view.tensor());

        VoxcWorkspace workspace = take_workspace();
        int is_done = voxc_run_model(model_, given.data(), results.data(), &workspace, &error);
        std::lock_guard<std::mutex> lock(mutex_);
        idle_.push_back(workspace);
        if (!is_done) throw Error(error.message);
        return outputs;
    }

    /* For a model with one input. It gives the first output. */
    Output operator()(const Input &input) const { return std::move(run({input}).front()); }

  private:
    VoxcWorkspace take_workspace() const {
        std::lock_guard<std::mutex> lock(mutex_);
        if (idle_.empty()) return {nullptr, 0};
        VoxcWorkspace workspace = idle_.back();
        idle_.pop_back();
        return workspace;
    }

    VoxcModel *model_;
    mutable std::mutex mutex_;
    mutable std::vector<VoxcWorkspace> idle_;
};

} // namespace voxc

#endif
