/* Opens an exported model and runs it, with all of its folds, on the processor. Each model keeps its libraries to
 * itself, so a program may hold any number. */
#ifndef VOXC_LOADER_H
#define VOXC_LOADER_H

#include <stdlib.h>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <malloc.h>
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#define VOXC_LONGEST_PATH 4096

/* What an export's header says of its model. The lists of text end with NULL. */
typedef struct {
    const char *const *input_names, *const *output_names, *const *size_reasons;
    const VoxcVariant *variants; /* those of the first fold, then those of the second, and so on */
    size_t variant_count, fold_count;
} VoxcExport;

typedef struct {
    char message[VOXC_LONGEST_PATH + 256];
} VoxcError;

/* The memory of one call, which later calls use again. Zero it at first, and release it with voxc_free(memory). */
typedef struct {
    void *memory;
    uint64_t bytes;
} VoxcWorkspace;

typedef struct {
    void *library, *packed, *bundled[16];
    const VoxcDescription *description;
} VoxcFold;

typedef struct {
    const VoxcExport *exported;
    const VoxcDescription *description; /* with open sizes, for the typical ones */
    VoxcFold *folds;
    VoxcLaunch launch;
    int32_t threads;
} VoxcModel;

static inline uint64_t voxc_aligned(uint64_t bytes) { return (bytes / VOXC_ALIGNMENT + 1) * VOXC_ALIGNMENT; }

/* Gives 0, for a caller to return. */
static inline int voxc_fail(VoxcError *error, const char *problem, const char *subject) {
    if (error) snprintf(error->message, sizeof error->message, "%s%s", problem, subject);
    return 0;
}

/* Paths are UTF-8 on every system. */
#ifdef _WIN32
static inline void *voxc_allocate(uint64_t bytes) { return _aligned_malloc(voxc_aligned(bytes), VOXC_ALIGNMENT); }
static inline void voxc_free(void *memory) { _aligned_free(memory); }
static inline void *voxc_symbol(void *library, const char *name) {
    return (void *)GetProcAddress((HMODULE)library, name);
}
static inline void *voxc_open_path(const char *path, int is_library) {
    wchar_t wide[VOXC_LONGEST_PATH], whole[VOXC_LONGEST_PATH];
    if (!MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, VOXC_LONGEST_PATH)) return NULL;
    if (!_wfullpath(whole, wide, VOXC_LONGEST_PATH)) return NULL;
    return is_library ? (void *)LoadLibraryW(whole) : (void *)_wfopen(whole, L"rb");
}
#else
static inline void *voxc_allocate(uint64_t bytes) { return aligned_alloc(VOXC_ALIGNMENT, voxc_aligned(bytes)); }
static inline void voxc_free(void *memory) { free(memory); }
static inline void *voxc_symbol(void *library, const char *name) { return dlsym(library, name); }
static inline void *voxc_open_path(const char *path, int is_library) {
    return is_library ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : (void *)fopen(path, "rb");
}
#endif

static inline void *voxc_open_file(const char *folder, const char *name, int is_library, VoxcError *error) {
    char path[VOXC_LONGEST_PATH];
    int fits = snprintf(path, sizeof path, "%s/%s", *folder ? folder : ".", name) < (int)sizeof path;
    void *opened = fits ? voxc_open_path(path, is_library) : NULL;
    if (!opened) voxc_fail(error, "a file of the model is missing or damaged; copy it from the export to ", path);
    return opened;
}

static inline DLTensor voxc_bytes(void *data, int64_t *bytes) {
    DLTensor tensor = {data, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, bytes, NULL, 0};
    return tensor;
}

static inline VoxcContext voxc_context(const VoxcModel *model, const VoxcFold *fold, void *scratch) {
    VoxcContext context;
    memset(&context, 0, sizeof context);
    context.size = sizeof context;
    context.launch = model->launch;
    context.threads = model->threads;
    context.scratch = scratch;
    context.scratch_bytes = fold->description->scratch_bytes;
    context.bundled = fold->bundled;
    return context;
}

static inline int voxc_open_fold(VoxcModel *model, VoxcFold *fold, const VoxcVariant *variant, const char *folder,
                                 VoxcError *error) {
    typedef int32_t (*Prepare)(const VoxcContext *, const DLTensor *, const DLTensor *);
    for (size_t index = 0; index < sizeof fold->bundled / sizeof *fold->bundled && variant->bundled[index]; index++)
        if (!(fold->bundled[index] = voxc_open_file(folder, variant->bundled[index], 1, error))) return 0;
    if (!(fold->library = voxc_open_file(folder, variant->library, 1, error))) return 0;
    fold->description = (const VoxcDescription *)voxc_symbol(fold->library, "voxc_description");
    if (!fold->description) return voxc_fail(error, "this library is no model's: ", variant->library);
    FILE *file = (FILE *)voxc_open_file(folder, variant->weights, 0, error);
    if (!file) return 0;

    int64_t weights_bytes = fold->description->weights_bytes, packed_bytes = fold->description->prepare_bytes;
    DLTensor weights = voxc_bytes(voxc_allocate(weights_bytes), &weights_bytes);
    DLTensor packed = voxc_bytes(fold->packed = voxc_allocate(packed_bytes), &packed_bytes);
    VoxcContext context = voxc_context(model, fold, voxc_allocate(model->threads * fold->description->scratch_bytes));
    int is_ready = 1;
    if (!weights.data || !packed.data || !context.scratch)
        is_ready = voxc_fail(error, "out of memory for ", variant->weights);
    else if (fread(weights.data, 1, weights_bytes, file) != (size_t)weights_bytes || fgetc(file) != EOF)
        is_ready = voxc_fail(error, "these weights are incomplete, or of another export: ", variant->weights);
    else if (((Prepare)voxc_symbol(fold->library, "voxc_prepare"))(&context, &weights, &packed) != VOXC_OK)
        is_ready = voxc_fail(error, "cannot pack ", variant->weights);
    fclose(file);
    voxc_free(weights.data);
    voxc_free(context.scratch);
    return is_ready;
}

/* The libraries stay loaded, since the pool's threads do. */
static inline void voxc_close_model(VoxcModel *model) {
    if (!model) return;
    for (size_t fold = 0; fold < model->exported->fold_count; fold++) voxc_free(model->folds[fold].packed);
    free(model);
}

static inline VoxcModel *voxc_open_model(const VoxcExport *exported, const char *folder, int32_t threads,
                                         VoxcError *error) {
    const VoxcVariant *variant = exported->variants, *end = variant + exported->variant_count;
    while (variant < end && !voxc_runs_here(variant)) variant++;
    VoxcModel *model = (VoxcModel *)calloc(1, sizeof *model + exported->fold_count * sizeof(VoxcFold));
    void *pool = NULL;
    if (!model)
        voxc_fail(error, "out of memory", "");
    else if (threads < 1)
        voxc_fail(error, "threads must be at least 1", "");
    else if (variant == end)
        voxc_fail(error, "this machine cannot run the model; compile it for another target or system", "");
    else
        pool = voxc_open_file(folder, variant->pool, 1, error);
    if (!pool) {
        free(model);
        return NULL;
    }
    model->exported = exported;
    model->folds = (VoxcFold *)(model + 1);
    model->launch = (VoxcLaunch)voxc_symbol(pool, "voxc_pool_launch");
    model->threads = threads;
    for (size_t fold = 0; fold < exported->fold_count; fold++)
        if (!voxc_open_fold(model, &model->folds[fold], variant + fold * exported->variant_count, folder, error)) {
            voxc_close_model(model);
            return NULL;
        }
    model->description = model->folds[0].description;
    return model;
}

/* Whether the tensors have the described dtypes and ranks, and if `is_sized`, the described shapes. */
static inline int voxc_match(const DLTensor *given, const DLTensor *described, int64_t count, int is_sized,
                             const char *const *names, VoxcError *error) {
    for (int64_t index = 0; index < count; index++) {
        const DLTensor *one = &given[index], *other = &described[index];
        if (one->device.device_type != kDLCPU) return voxc_fail(error, "not in the host's memory: ", names[index]);
        if (memcmp(&one->dtype, &other->dtype, sizeof one->dtype))
            return voxc_fail(error, "the model has another dtype for ", names[index]);
        if (one->ndim != other->ndim ||
            (is_sized && one->ndim && memcmp(one->shape, other->shape, one->ndim * sizeof *one->shape)))
            return voxc_fail(error, "the model has another shape for ", names[index]);
    }
    return 1;
}

static inline VoxcDescription *voxc_describe_fold(const VoxcModel *model, const VoxcFold *fold, const DLTensor *inputs,
                                                  VoxcError *error) {
    typedef int32_t (*Describe)(const DLTensor *, VoxcDescription *, uint64_t, int64_t *);
    typedef uint64_t (*Bytes)(void);
    const VoxcDescription *typical = fold->description;
    Describe describe = (Describe)voxc_symbol(fold->library, "voxc_describe");
    if (!voxc_match(inputs, typical->inputs, typical->input_count, !describe, model->exported->input_names, error))
        return NULL;
    uint64_t bytes = describe ? ((Bytes)voxc_symbol(fold->library, "voxc_description_bytes"))() : sizeof *typical;
    VoxcDescription *description = (VoxcDescription *)voxc_allocate(bytes);
    int64_t unmet = 0;
    int32_t status = description && describe ? describe(inputs, description, bytes, &unmet) : (int32_t)VOXC_OK;
    if (description && !describe) *description = *typical;
    if (description && status == VOXC_OK) return description;
    if (status == VOXC_BAD_SIZE)
        voxc_fail(error, "the network cannot take these sizes, since ", model->exported->size_reasons[unmet]);
    else if (status == VOXC_BAD_INPUT)
        voxc_fail(error, "a fixed axis of an input has another size, or one open size has two values", "");
    else
        voxc_fail(error, description ? "at these sizes a tensor would be too large" : "out of memory", "");
    voxc_free(description);
    return NULL;
}

static inline uint64_t voxc_elements(const DLTensor *tensor) {
    uint64_t count = 1;
    for (int32_t axis = 0; axis < tensor->ndim; axis++) count *= tensor->shape[axis];
    return count;
}

static inline uint64_t voxc_tensor_bytes(const DLTensor *tensor) {
    return voxc_elements(tensor) * tensor->dtype.bits / 8;
}

static inline int64_t voxc_stride(const DLTensor *tensor, int32_t axis) {
    if (tensor->strides) return tensor->strides[axis];
    int64_t stride = 1;
    while (++axis < tensor->ndim) stride *= tensor->shape[axis];
    return stride;
}

static inline int voxc_lie_alike(const DLTensor *one, const DLTensor *other) {
    for (int32_t axis = 0; axis < one->ndim; axis++)
        if (one->shape[axis] > 1 && voxc_stride(one, axis) != voxc_stride(other, axis)) return 0;
    return 1;
}

/* Copies between two layouts of one shape, from `axis` on. */
static inline void voxc_copy(char *to, const DLTensor *target, const char *from, const DLTensor *source, int32_t axis) {
    int64_t size = source->dtype.bits / 8, to_step = size * voxc_stride(target, axis);
    int64_t from_step = size * voxc_stride(source, axis);
    for (int64_t index = 0; index < source->shape[axis]; index++, to += to_step, from += from_step)
        if (axis + 1 < source->ndim)
            voxc_copy(to, target, from, source, axis + 1);
        else if (size == 4)
            memcpy(to, from, 4);
        else
            memcpy(to, from, size);
}

/* Adds a fold's output to the total, and then divides that. The export has checked that it is float or double. */
static inline void voxc_accumulate(const DLTensor *total, const void *more, size_t divisor) {
    uint64_t count = voxc_elements(total);
    float *narrow = (float *)total->data;
    double *wide = (double *)total->data;
    for (uint64_t index = 0; index < count && total->dtype.bits == 32; index++)
        narrow[index] = (narrow[index] + ((const float *)more)[index]) / (float)divisor;
    for (uint64_t index = 0; index < count && total->dtype.bits == 64; index++)
        wide[index] = (wide[index] + ((const double *)more)[index]) / (double)divisor;
}

static inline int voxc_reserve(VoxcWorkspace *workspace, uint64_t bytes, VoxcError *error) {
    if (workspace->bytes >= bytes) return 1;
    voxc_free(workspace->memory);
    workspace->memory = voxc_allocate(bytes);
    workspace->bytes = workspace->memory ? bytes : 0;
    return workspace->memory ? 1 : voxc_fail(error, "out of memory for a call of the model", "");
}

/* `outputs` lie as the model's own do, and have no byte_offset. A later fold is added to them. */
static inline int voxc_run_fold(const VoxcModel *model, size_t number, const DLTensor *given, const DLTensor *inputs,
                                const DLTensor *outputs, VoxcWorkspace *workspace, VoxcError *error) {
    typedef int32_t (*Run)(const VoxcContext *, const DLTensor *, const DLTensor *, const DLTensor *, const DLTensor *);
    const VoxcFold *fold = &model->folds[number];
    VoxcDescription *sized = voxc_describe_fold(model, fold, given, error);
    if (!sized) return 0;
    int64_t count = sized->output_count, arena_bytes = sized->arena_bytes, packed_bytes = sized->packed_bytes;
    uint64_t scratch_at = voxc_aligned(arena_bytes), list_at = scratch_at + model->threads * sized->scratch_bytes;
    uint64_t results_at = list_at + voxc_aligned(count * sizeof *outputs), bytes = results_at;
    for (int64_t index = 0; index < count && number; index++) bytes += voxc_aligned(voxc_tensor_bytes(&outputs[index]));
    voxc_free(sized);
    if (!voxc_reserve(workspace, bytes, error)) return 0;

    char *memory = (char *)workspace->memory;
    DLTensor *results = (DLTensor *)memcpy(memory + list_at, outputs, count * sizeof *outputs);
    for (int64_t index = 0; index < count && number; index++) {
        results[index].data = memory + results_at;
        results_at += voxc_aligned(voxc_tensor_bytes(&outputs[index]));
    }
    VoxcContext context = voxc_context(model, fold, memory + scratch_at);
    DLTensor packed = voxc_bytes(fold->packed, &packed_bytes), arena = voxc_bytes(memory, &arena_bytes);
    int32_t status = ((Run)voxc_symbol(fold->library, "voxc_run"))(&context, &packed, &arena, inputs, results);
    if (status == VOXC_BAD_INDEX) return voxc_fail(error, "an index that came from the data is out of range", "");
    if (status != VOXC_OK) return voxc_fail(error, "the model failed, or an array is null or misaligned", "");
    size_t folds = model->exported->fold_count;
    for (int64_t index = 0; index < count && number; index++)
        voxc_accumulate(&outputs[index], results[index].data, number + 1 == folds ? folds : 1);
    return 1;
}

/* An array that lies otherwise than the model's own is copied. */
static inline int voxc_run_model(const VoxcModel *model, const DLTensor *inputs, const DLTensor *outputs,
                                 VoxcWorkspace *workspace, VoxcError *error) {
    VoxcDescription *sized = voxc_describe_fold(model, model->folds, inputs, error);
    if (!sized) return 0;
    int64_t first_output = sized->input_count, count = first_output + sized->output_count;
    DLTensor *arrays = (DLTensor *)calloc(count, sizeof *arrays + sizeof(void *));
    const char *const *names = model->exported->output_names;
    int is_done = arrays ? voxc_match(outputs, sized->outputs, sized->output_count, 1, names, error)
                         : voxc_fail(error, "out of memory", "");
    void **copies = arrays ? (void **)(arrays + count) : NULL;
    for (int64_t index = 0; index < count && is_done; index++) {
        int is_input = index < first_output;
        const DLTensor *given = is_input ? &inputs[index] : &outputs[index - first_output];
        arrays[index] = is_input ? sized->inputs[index] : sized->outputs[index - first_output];
        char *data = (char *)given->data + given->byte_offset;
        if (voxc_lie_alike(given, &arrays[index]))
            arrays[index].data = data;
        else if (!(arrays[index].data = copies[index] = voxc_allocate(voxc_tensor_bytes(given))))
            is_done = voxc_fail(error, "out of memory for a copy of an array", "");
        else if (is_input)
            voxc_copy((char *)copies[index], &arrays[index], data, given, 0);
    }
    for (size_t fold = 0; fold < model->exported->fold_count && is_done; fold++)
        is_done = voxc_run_fold(model, fold, inputs, arrays, arrays + first_output, workspace, error);
    for (int64_t index = 0; index < count && copies; index++) {
        if (copies[index] && index >= first_output && is_done) {
            const DLTensor *given = &outputs[index - first_output];
            voxc_copy((char *)given->data + given->byte_offset, given, (char *)copies[index], &arrays[index], 0);
        }
        voxc_free(copies[index]);
    }
    free(arrays);
    voxc_free(sized);
    return is_done;
}

#endif
