/* Linked with an exported module and its pool, through the voxc.h of this folder: program WEIGHTS < INPUT > OUTPUT */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "voxc.h"

static void *allocate(uint64_t bytes) { return aligned_alloc(VOXC_ALIGNMENT, (bytes / VOXC_ALIGNMENT + 1) * VOXC_ALIGNMENT); }

static DLTensor area(int64_t *bytes) { return (DLTensor){allocate(*bytes), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, bytes}; }

static size_t size_of(const DLTensor *tensor) {
    size_t bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
    return bytes;
}

int main(int count, char **arguments) {
    const VoxcDescription *module = &voxc_description;
    assert(count == 2 && voxc_interface_version == VOXC_INTERFACE_VERSION && module->size >= sizeof *module);
    assert(module->input_count == 1 && module->output_count == 1 && module->packed_bytes <= module->prepare_bytes);
    double *clock = calloc(module->kernel_count + 1, sizeof *clock);
    VoxcContext context = {.size = sizeof context, .launch = voxc_pool_launch, .threads = 3,
                           .scratch = allocate(3 * module->scratch_bytes), .scratch_bytes = module->scratch_bytes,
                           .profile = voxc_pool_profile, .profiler = clock};
    int64_t sizes[] = {module->weights_bytes, module->prepare_bytes, module->arena_bytes};
    DLTensor weights = area(&sizes[0]), packed = area(&sizes[1]), arena = area(&sizes[2]);
    DLTensor input = module->inputs[0], output = module->outputs[0];
    input.data = allocate(size_of(&input));
    output.data = allocate(size_of(&output));

    assert(fread(weights.data, 1, sizes[0], fopen(arguments[1], "rb")) == (size_t)sizes[0]);
    assert(fread(input.data, 1, size_of(&input), stdin) == size_of(&input));
    assert(voxc_prepare(&context, &weights, &packed) == VOXC_OK);
    assert(voxc_run(NULL, &packed, &arena, &input, &output) == VOXC_BAD_CONTEXT);
    assert(voxc_run(&context, &packed, &arena, &output, &output) == VOXC_BAD_INPUT);
    assert(voxc_run(&context, &packed, &arena, &input, &output) == VOXC_OK);
    assert(clock[module->kernel_count] > 0);
    return fwrite(output.data, 1, size_of(&output), stdout) != size_of(&output);
}
