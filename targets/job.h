/* What voxc_runtime needs to label a scan, beyond voxc.h. It is no part of the C interface, and follows entry.h. */

typedef struct {
    Stage adapted;
    int32_t axes;
    int32_t extents[4]; /* of its grid, by their places among its words */
} JobKernel;

/* A processor gives each point of the grid a task, and a GPU a thread. */
static int32_t launch_job(const VoxcContext *context, const JobKernel *kernel, const int64_t *words) {
    int64_t points = 1;
    for (int32_t axis = 0; axis < kernel->axes; axis++) points *= words[kernel->extents[axis]];
    if (points == 0) return VOXC_OK;
    Closure closure = {kernel->adapted, (void *const *)words, context->scratch, context->scratch_bytes};
    int32_t status = DEVICE == kDLCPU ? do_tasks(context, &closure, points)
                                      : kernel->adapted(points, closure.arguments, (char *)context);
    return status ? VOXC_KERNEL_FAILED : VOXC_OK;
}

/* As voxc_run, but it stops before the head and writes no output. `head` gets the addresses of what that would read. */
int32_t voxc_run_trunk(const VoxcContext *context, const DLTensor *packed, const DLTensor *arena,
                       const DLTensor *inputs, const DLTensor *outputs, void **head) {
    return run_program(context, packed, arena, inputs, outputs, head);
}
