/* Runs a module from C, or from C++. Its inputs are raw bytes on stdin, and its outputs go to stdout.
 *
 *     voxc export model.voxc exported
 *     cc -Iexported examples/run_module.c -ldl -o run_module
 *     ./run_module exported 4 < input.raw > output.raw
 *
 * A module with open sizes takes the shapes of each call, with commas between those of several inputs:
 *
 *     cat small.raw large.raw | ./run_module exported 4 1x1x32x32x32 1x1x64x96x160 > outputs.raw
 */
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32 /* there, leave out -ldl */
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define dlopen(path, flags) ((void *)LoadLibraryA(path))
#define dlsym(library, name) ((void *)GetProcAddress((HMODULE)(library), name))
#define dlerror() "a library of the module"
#define aligned_alloc(alignment, bytes) _aligned_malloc(bytes, alignment)
#define release _aligned_free
#define SEPARATOR "\\"
#else
#include <dlfcn.h>
#define release free
#define SEPARATOR "/"
#endif

#include "voxc_model.h"

typedef int32_t (*Prepare)(const VoxcContext *, const DLTensor *, const DLTensor *);
typedef int32_t (*Run)(const VoxcContext *, const DLTensor *, const DLTensor *, const DLTensor *, const DLTensor *);
typedef int32_t (*Describe)(const DLTensor *, VoxcDescription *, uint64_t, int64_t *);
typedef uint64_t (*DescriptionBytes)(void);

static void require(int condition, const char *problem, const char *subject) {
    if (condition) return;
    fprintf(stderr, "error: %s%s\n", problem, subject ? subject : "");
    exit(1);
}

static void *allocate(uint64_t bytes) {
    void *memory = aligned_alloc(VOXC_ALIGNMENT, (bytes / VOXC_ALIGNMENT + 1) * VOXC_ALIGNMENT);
    require(memory != NULL, "out of memory", NULL);
    return memory;
}

static DLTensor byte_tensor(int64_t *bytes) {
    DLTensor tensor = {allocate(*bytes), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, bytes, NULL, 0};
    return tensor;
}

static size_t size_of(const DLTensor *tensor) {
    size_t bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
    return bytes;
}

/* The description's tensors lack only their data. */
static DLTensor *allocate_like(const DLTensor *described, int64_t count) {
    DLTensor *tensors = (DLTensor *)allocate(count * sizeof *tensors);
    for (int64_t index = 0; index < count; index++) {
        tensors[index] = described[index];
        tensors[index].data = allocate(size_of(&described[index]));
    }
    return tensors;
}

static void free_tensors(DLTensor *tensors, int64_t count) {
    for (int64_t index = 0; index < count; index++) release(tensors[index].data);
    release(tensors);
}

/* The outputs' shapes and the arena's bytes, for inputs of the shapes in `text`. */
static VoxcDescription *describe_at(void *library, const VoxcDescription *module, const char *text) {
    Describe describe = (Describe)dlsym(library, "voxc_describe");
    require(describe != NULL, "the module's shapes are fixed; leave out ", text);
    DLTensor *inputs = (DLTensor *)allocate(module->input_count * sizeof *inputs);
    int64_t *sizes = (int64_t *)allocate(strlen(text) * sizeof *sizes), *size = sizes;
    const char *rest = text;
    for (int64_t index = 0; index < module->input_count; index++) {
        inputs[index] = module->inputs[index];
        inputs[index].shape = size;
        for (int axis = 0; axis < inputs[index].ndim; axis++) {
            char *end;
            *size++ = strtoll(rest, &end, 10);
            require(end != rest, "too few sizes in ", text);
            rest = end + (*end == 'x' || *end == ',');
        }
    }
    require(!*rest, "too many sizes in ", text);

    uint64_t bytes = ((DescriptionBytes)dlsym(library, "voxc_description_bytes"))();
    VoxcDescription *description = (VoxcDescription *)allocate(bytes);
    int64_t unmet;
    int32_t status = describe(inputs, description, bytes, &unmet);
    if (status == VOXC_BAD_SIZE) require(0, "the network cannot take that size, since ", voxc_size_reasons[unmet]);
    require(status == VOXC_OK, status == VOXC_TOO_LARGE ? "too large: " : "the module does not take ", text);
    release(sizes);
    release(inputs);
    return description;
}

/* Calls from several threads each need an arena, and a context with its own scratch. */
static void call(Run run, const VoxcContext *context, const DLTensor *packed, const VoxcDescription *module, int last) {
    int64_t arena_bytes = module->arena_bytes;
    DLTensor arena = byte_tensor(&arena_bytes);
    DLTensor *inputs = allocate_like(module->inputs, module->input_count);
    DLTensor *outputs = allocate_like(module->outputs, module->output_count);
    for (int64_t index = 0; index < module->input_count; index++) {
        size_t bytes = size_of(&inputs[index]);
        require(fread(inputs[index].data, 1, bytes, stdin) == bytes, "too few bytes for ", voxc_input_names[index]);
    }
    require(!last || getchar() == EOF, "there are more bytes than the inputs take", NULL);
    require(run(context, packed, &arena, inputs, outputs) == VOXC_OK, "voxc_run failed", NULL);
    for (int64_t index = 0; index < module->output_count; index++) {
        size_t bytes = size_of(&outputs[index]);
        require(fwrite(outputs[index].data, 1, bytes, stdout) == bytes && fflush(stdout) == 0, "cannot write ",
                voxc_output_names[index]);
    }
    free_tensors(inputs, module->input_count);
    free_tensors(outputs, module->output_count);
    release(arena.data);
}

static const char *join(const char *folder, const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s" SEPARATOR "%s", folder, name);
    return path;
}

static void *open_library(const char *folder, const char *name) {
    void *library = dlopen(join(folder, name), RTLD_NOW);
    require(library != NULL, "cannot load ", dlerror());
    return library;
}

int main(int count, char **arguments) {
    require(count >= 3 && atoi(arguments[2]) > 0, "usage: run_module FOLDER THREADS [SHAPES...] < IN > OUT", NULL);
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    const char *folder = arguments[1];
    const VoxcVariant *variant = voxc_choose_variant();
    require(variant != NULL, "this machine cannot run the module; compile it for another target or system", NULL);

    void *bundled[16];
    for (int index = 0; index < 16 && variant->bundled[index]; index++)
        bundled[index] = open_library(folder, variant->bundled[index]);
    void *library = open_library(folder, variant->library);
    const int32_t *version = (const int32_t *)dlsym(library, "voxc_interface_version");
    require(version && (*version == VOXC_INTERFACE_VERSION || *version == VOXC_OPEN_INTERFACE_VERSION),
            "the header does not fit ", variant->library);
    const VoxcDescription *module = (const VoxcDescription *)dlsym(library, "voxc_description");
    Prepare prepare = (Prepare)dlsym(library, "voxc_prepare");
    Run run = (Run)dlsym(library, "voxc_run");

    VoxcContext context;
    memset(&context, 0, sizeof context);
    context.size = sizeof context;
    context.threads = atoi(arguments[2]);
    context.launch = (VoxcLaunch)dlsym(open_library(folder, variant->pool), "voxc_pool_launch");
    context.scratch_bytes = module->scratch_bytes;
    context.scratch = allocate(context.threads * context.scratch_bytes);
    context.bundled = bundled;

    /* Once: pack the weights. */
    int64_t weights_bytes = module->weights_bytes, packed_bytes = module->prepare_bytes;
    DLTensor weights = byte_tensor(&weights_bytes), packed = byte_tensor(&packed_bytes);
    FILE *file = fopen(join(folder, variant->weights), "rb");
    require(file && fread(weights.data, 1, weights_bytes, file) == (size_t)weights_bytes && fgetc(file) == EOF,
            "cannot read the module's ", variant->weights);
    fclose(file);
    require(prepare(&context, &weights, &packed) == VOXC_OK, "voxc_prepare failed", NULL);
    release(weights.data);

    /* With no shapes, open sizes have their typical values. */
    if (count == 3) call(run, &context, &packed, module, 1);
    for (int index = 3; index < count; index++) {
        VoxcDescription *sized = describe_at(library, module, arguments[index]);
        call(run, &context, &packed, sized, index + 1 == count);
        release(sized);
    }
    return 0;
}
