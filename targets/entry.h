/* The part of the entry functions that is the same in every module. Generated code defines the tables that it reads:
 * data compiles much faster than thousands of calls would. */
#include <stddef.h>
#include <string.h>

#include "voxc.h"

#ifdef VOXC_CUDA /* every array is on the device, and a stage only queues a launch */
#define DEVICE kDLCUDA
#define PORT_ALIGNMENT(dtype) VOXC_DEVICE_ALIGNMENT
#define COPY(to, from, bytes, context) voxc_device_copy(to, from, bytes, (context)->stream)
#define WAIT(context) voxc_device_synchronize((context)->stream)
#else
#define DEVICE kDLCPU
#define PORT_ALIGNMENT(dtype) ((dtype).bits / 8)
#define COPY(to, from, bytes, context) (memcpy(to, from, bytes), 0)
#define WAIT(context) 0
#endif

/* A kernel's name in the object code. macOS writes an underscore before each. */
#ifdef __APPLE__
#define LABEL(symbol) __asm__("_" #symbol)
#else
#define LABEL(symbol) __asm__(#symbol)
#endif

/* SIZE starts at 0, so that a stage gets an open size where it would get an address. */
enum Area { SIZE, WEIGHTS, PACKED, CHECKS, ARENA, PORTS /* then each input, and each output */ };

typedef struct {
    int32_t area;
    uint64_t offset;
} Address;

/* A task that watches sets its byte of the first workspace to 1 if a transform may have spread a NaN or an infinity.
 * Only after such an alarm are the stages run that mend its kernel's result. */
enum Role { WORKS, WATCHES, MENDS };

typedef int32_t (*Stage)(int64_t task, void *const *arguments, char *scratch);

typedef struct {
    int64_t kernel;
    Stage stage;
    int64_t tasks;
    int32_t argument_count;
    const Address *arguments;
    int32_t role;
    int32_t first_workspace; /* among the arguments */
} Call;

typedef struct {
    uint64_t copied_bytes; /* constants that run steps read lead both the weights and the packed area */
    int64_t prepare_count;
    const Call *prepare;
    int64_t check_count;    /* each leaves an int32 in the arena, which is 1 if it found an index out of range */
    uint64_t checks_offset; /* of the first; the arena's other buffers follow the last */
    int64_t run_count;
    const Call *run;
    int64_t trunk_count; /* the kernels before the head, which job.h can leave out */
    int64_t head_count;
    const Address *head; /* what it reads */
} Program;

static const Program program;

/* With open sizes, the offsets and the tasks in `program.run` are numbers of `values`. */
typedef struct {
    const VoxcDescription *module;
    const int64_t *values;
} Sized;

#ifdef VOXC_OPEN_SIZES
static int32_t describe_call(const DLTensor *inputs, const DLTensor *arena, Sized *sized);
const int32_t voxc_interface_version = VOXC_OPEN_INTERFACE_VERSION;
#else
#define describe_call(inputs, arena, sized) VOXC_OK
const int32_t voxc_interface_version = VOXC_INTERFACE_VERSION;
#endif

typedef struct {
    Stage stage;
    void *const *arguments;
    char *scratch;
    uint64_t scratch_bytes;
} Closure;

static char *start_of(const DLTensor *tensor) { return (char *)((uintptr_t)tensor->data + tensor->byte_offset); }

static int is_usable(const VoxcContext *context) {
    if (!context || context->size < offsetof(VoxcContext, bundled) + sizeof context->bundled) return 0;
    if (context->launch && context->threads < 1) return 0;
    if (voxc_description.scratch_bytes == 0) return 1;
    return context->scratch && context->scratch_bytes >= voxc_description.scratch_bytes &&
           ((uintptr_t)context->scratch | context->scratch_bytes) % VOXC_ALIGNMENT == 0;
}

static int has_room(const DLTensor *area, uint64_t bytes) {
    if (bytes == 0) return 1;
    return area && area->data && area->device.device_type == DEVICE && area->dtype.code == kDLUInt &&
           area->dtype.bits == 8 && area->dtype.lanes == 1 && area->ndim == 1 && area->shape &&
           area->shape[0] >= (int64_t)bytes && (!area->strides || area->strides[0] == 1) &&
           (uintptr_t)start_of(area) % VOXC_ALIGNMENT == 0;
}

static int matches(const DLTensor *given, const DLTensor *wanted) {
    if (given->device.device_type != wanted->device.device_type || given->ndim != wanted->ndim) return 0;
    if (memcmp(&given->dtype, &wanted->dtype, sizeof(DLDataType)) || (given->ndim && !given->shape)) return 0;
    int64_t elements = 1;
    int same_order = 1;
    for (int axis = wanted->ndim - 1; axis >= 0; axis--) {
        if (given->shape[axis] != wanted->shape[axis]) return 0;
        int64_t stride = given->strides ? given->strides[axis] : elements;
        if (wanted->shape[axis] > 1 && stride != wanted->strides[axis]) same_order = 0;
        elements *= wanted->shape[axis];
    }
    if (elements == 0) return 1;
    return same_order && given->data && (uintptr_t)start_of(given) % PORT_ALIGNMENT(wanted->dtype) == 0;
}

static int bind_ports(const DLTensor *given, const DLTensor *wanted, int64_t count, char **areas) {
    for (int64_t port = 0; port < count; port++) {
        if (!given || !matches(&given[port], &wanted[port])) return 0;
        areas[port] = start_of(&given[port]);
    }
    return 1;
}

static int32_t do_task(void *opaque, int64_t task, int32_t thread) {
    const Closure *closure = opaque;
    return closure->stage(task, closure->arguments, closure->scratch + thread * closure->scratch_bytes);
}

static int32_t do_tasks(const VoxcContext *context, Closure *closure, int64_t tasks) {
    if (context->launch && tasks > 1) return context->launch(context->pool, context->threads, do_task, closure, tasks);
    int32_t status = 0;
    for (int64_t task = 0; task < tasks && !status; task++) status = do_task(closure, task, 0);
    return status;
}

static int is_any_set(const uint8_t *bytes, int64_t count) {
    uint8_t any = 0;
    for (int64_t index = 0; index < count; index++) any |= bytes[index];
    return any;
}

static void *located(Address address, char *const *areas, const int64_t *values) {
    return (void *)((uintptr_t)areas[address.area] + (values ? (uint64_t)values[address.offset] : address.offset));
}

static int32_t make_call(const VoxcContext *context, const Call *call, char *const *areas, const int64_t *values,
                         int *alarm) {
    if (call->role == MENDS && !*alarm) return 0;
    void *arguments[call->argument_count + 1];
    for (int32_t index = 0; index < call->argument_count; index++)
        arguments[index] = located(call->arguments[index], areas, values);
    arguments[call->argument_count] = (void *)context; /* for a stage that calls a bundled library */
    Closure closure = {call->stage, arguments, context->scratch, context->scratch_bytes};
    int64_t tasks = values ? values[call->tasks] : call->tasks;
    int32_t status = do_tasks(context, &closure, tasks);
    if (call->role == WATCHES) *alarm = is_any_set(arguments[call->first_workspace], tasks);
    return status;
}

int32_t voxc_prepare(const VoxcContext *context, const DLTensor *weights, const DLTensor *packed) {
    if (!is_usable(context)) return VOXC_BAD_CONTEXT;
    if (!has_room(weights, voxc_description.weights_bytes) || !has_room(packed, voxc_description.prepare_bytes))
        return VOXC_BAD_MEMORY;
    char *areas[PORTS] = {[WEIGHTS] = weights ? start_of(weights) : NULL, [PACKED] = packed ? start_of(packed) : NULL};
    if (program.copied_bytes && COPY(areas[PACKED], areas[WEIGHTS], program.copied_bytes, context))
        return VOXC_KERNEL_FAILED;
    for (int64_t index = 0; index < program.prepare_count; index++)
        if (make_call(context, &program.prepare[index], areas, NULL, NULL)) return VOXC_KERNEL_FAILED;
    return VOXC_OK;
}

static uint64_t check_bytes(void) { return program.check_count * sizeof(int32_t); }

static int32_t check_indices(const VoxcContext *context, const DLTensor *arena, int64_t *which) {
    if (!is_usable(context)) return VOXC_BAD_CONTEXT;
    if (program.check_count == 0) return VOXC_OK;
    if (!has_room(arena, program.checks_offset + check_bytes())) return VOXC_BAD_MEMORY;
    int32_t answers[program.check_count + 1]; /* never of length 0 */
    if (COPY(answers, start_of(arena) + program.checks_offset, check_bytes(), context) || WAIT(context))
        return VOXC_KERNEL_FAILED;
    for (int64_t check = 0; check < program.check_count; check++) {
        if (!answers[check]) continue;
        if (which) *which = check;
        return VOXC_BAD_INDEX;
    }
    return VOXC_OK;
}

#if defined(VOXC_INDEX_CHECKS) || defined(VOXC_CUDA)
int32_t voxc_check_indices(const VoxcContext *context, const DLTensor *arena, int64_t *which) {
    return check_indices(context, arena, which);
}
#endif

static int32_t run_program(const VoxcContext *context, const DLTensor *packed, const DLTensor *arena,
                           const DLTensor *inputs, const DLTensor *outputs, void **head) {
    if (!is_usable(context)) return VOXC_BAD_CONTEXT;
    Sized sized = {&voxc_description, NULL};
    int32_t status = describe_call(inputs, arena, &sized);
    if (status) return status;
    const VoxcDescription *module = sized.module;
    if (!has_room(packed, module->packed_bytes) || !has_room(arena, module->arena_bytes)) return VOXC_BAD_MEMORY;
    char *areas[PORTS + voxc_description.input_count + voxc_description.output_count];
    areas[SIZE] = areas[WEIGHTS] = NULL;
    areas[PACKED] = packed ? start_of(packed) : NULL;
    areas[CHECKS] = arena ? start_of(arena) + program.checks_offset : NULL;
    areas[ARENA] = arena ? areas[CHECKS] + (check_bytes() + VOXC_ALIGNMENT - 1) / VOXC_ALIGNMENT * VOXC_ALIGNMENT : NULL;
    if (!bind_ports(inputs, module->inputs, module->input_count, areas + PORTS)) return VOXC_BAD_INPUT;
    if (!bind_ports(outputs, module->outputs, module->output_count, areas + PORTS + module->input_count))
        return VOXC_BAD_OUTPUT;

    for (int64_t read = 0; head && read < program.head_count; read++)
        head[read] = located(program.head[read], areas, sized.values);
    int64_t index = 0, end = head ? program.trunk_count : module->kernel_count + 1;
    int alarm = 0;
    for (int64_t kernel = 0; kernel < end; kernel++) {
        if (context->profile) context->profile(context->profiler, kernel);
        for (; index < program.run_count && program.run[index].kernel == kernel; index++)
            if (make_call(context, &program.run[index], areas, sized.values, &alarm)) return VOXC_KERNEL_FAILED;
    }
    return DEVICE == kDLCPU ? check_indices(context, arena, NULL) : VOXC_OK;
}

int32_t voxc_run(const VoxcContext *context, const DLTensor *packed, const DLTensor *arena, const DLTensor *inputs,
                 const DLTensor *outputs) {
    return run_program(context, packed, arena, inputs, outputs, NULL);
}
