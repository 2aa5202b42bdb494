/* Runs the module that is unpacked in the current folder, from input0.bin... to output0.bin..., on two threads.
 * Each area has a protected page after it, or before it if the first argument is 1. Bundled libraries follow.
 * With open sizes, the inputs' shapes are read from shapes.bin. With LAYOUTS set, it only prints each port's. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "voxc.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static int at_start;

/* It reads as NaN until it is written. */
static void *fenced(size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
    char *memory = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED && (!room || !mprotect(memory + page, room, PROT_READ | PROT_WRITE)));
    memset(memory + page, 0xFF, room);
    return memory + page + (at_start ? 0 : room - bytes);
}

static DLTensor area(uint64_t bytes) {
    int64_t *shape = malloc(sizeof *shape);
    *shape = bytes;
    return (DLTensor){fenced((bytes + 63) / 64 * 64), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, shape, NULL, 0};
}

static size_t bytes_of(const DLTensor *tensor) {
    size_t bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
    return bytes;
}

static void transfer(const char *pattern, int number, const DLTensor *tensor, int writes) {
    char name[32];
    snprintf(name, sizeof name, pattern, number);
    FILE *file = fopen(name, writes ? "wb" : "rb");
    size_t bytes = bytes_of(tensor);
    CHECK(file && (writes ? fwrite(tensor->data, 1, bytes, file) : fread(tensor->data, 1, bytes, file)) == bytes);
    CHECK(!fclose(file));
}

static DLTensor *ports(const DLTensor *described, int64_t count) {
    DLTensor *tensors = calloc(count + 1, sizeof *tensors);
    for (int port = 0; port < count; port++) {
        tensors[port] = described[port];
        tensors[port].data = fenced(bytes_of(&described[port]));
    }
    return tensors;
}

static const VoxcDescription *sized(void *model, const VoxcDescription *typical) {
    __typeof__(voxc_describe) *describe = dlsym(model, "voxc_describe");
    __typeof__(voxc_description_bytes) *bytes = dlsym(model, "voxc_description_bytes");
    DLTensor *inputs = calloc(typical->input_count, sizeof *inputs);
    FILE *file = fopen("shapes.bin", "rb");
    for (int port = 0; port < typical->input_count; port++) {
        size_t rank = inputs[port].ndim = typical->inputs[port].ndim;
        CHECK(fread(inputs[port].shape = calloc(rank + 1, 8), 8, rank, file) == rank);
    }
    VoxcDescription *module = fenced(bytes());
    CHECK(describe(inputs, module, bytes(), NULL) == VOXC_OK);
    return module;
}

static void print_layouts(const DLTensor *tensors, int64_t count) {
    for (const DLTensor *each = tensors; each < tensors + count; each++, puts(""))
        for (int axis = 0; axis < each->ndim; axis++) printf("%ld %ld ", each->shape[axis], each->strides[axis]);
}

static void *open_library(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) fprintf(stderr, "%s\n", dlerror()), exit(1);
    return library;
}

int main(int count, char **arguments) {
    at_start = atoi(arguments[1]);
    void *bundled[count];
    for (int index = 2; index < count; index++) bundled[index - 2] = open_library(arguments[index]);
    void *model = open_library("./model.so"), *pool = open_library("./pool.so");
    const VoxcDescription *module = dlsym(model, "voxc_description");
    if (dlsym(model, "voxc_describe")) module = sized(model, module);
    if (getenv("LAYOUTS")) {
        print_layouts(module->inputs, module->input_count);
        print_layouts(module->outputs, module->output_count);
        return 0;
    }
    __typeof__(voxc_prepare) *prepare = dlsym(model, "voxc_prepare");
    __typeof__(voxc_run) *run = dlsym(model, "voxc_run");

    VoxcContext context = {.size = sizeof context, .launch = dlsym(pool, "voxc_pool_launch"), .threads = 2};
    context.scratch = fenced(context.threads * module->scratch_bytes);
    context.scratch_bytes = module->scratch_bytes;
    context.bundled = bundled;
    DLTensor weights = area(module->weights_bytes), packed = area(module->prepare_bytes);
    DLTensor arena = area(module->arena_bytes);
    DLTensor *inputs = ports(module->inputs, module->input_count);
    DLTensor *outputs = ports(module->outputs, module->output_count);

    transfer("weights.bin", 0, &weights, 0);
    for (int port = 0; port < module->input_count; port++) transfer("input%d.bin", port, &inputs[port], 0);
    CHECK(prepare(&context, &weights, &packed) == VOXC_OK);
    int32_t status = run(&context, &packed, &arena, inputs, outputs);
    if (status) return status;
    for (int port = 0; port < module->output_count; port++) transfer("output%d.bin", port, &outputs[port], 1);
    return 0;
}
