/* The C interface of a module's library.
 *
 * A library starts no thread, allocates nothing and keeps nothing between calls. Within one interface version,
 * structs only grow at their end, and a field that the caller's `size` does not reach counts as zero.
 */
#ifndef VOXC_H
#define VOXC_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VOXC_INTERFACE_VERSION 1
#define VOXC_OPEN_INTERFACE_VERSION 2 /* of a module with open sizes: all of version 1, and voxc_describe */
#define VOXC_ALIGNMENT 64 /* of weights, packed weights, the arena and each thread's scratch */
#define VOXC_DEVICE_ALIGNMENT 16 /* of inputs and outputs on a GPU */

/* To use DLPack's own declarations, include dlpack.h first. These have the same layout. */
#ifndef DLPACK_DLPACK_H_
typedef enum { kDLCPU = 1, kDLCUDA = 2 } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 } DLDataTypeCode;

typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;

typedef struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} DLDataType;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; null means planar (row-major) */
    uint64_t byte_offset;
} DLTensor;
#endif

/* Treat a status that is not listed as a failure: later libraries may have more. */
enum {
    VOXC_OK = 0,
    VOXC_BAD_CONTEXT = 1, /* null, too short, no threads, or scratch that is too small or misaligned */
    VOXC_BAD_MEMORY = 2,  /* weights, packed or arena: not bytes, too small, misaligned or on another device */
    VOXC_BAD_INPUT = 3,   /* dtype, shape, strides, device or alignment */
    VOXC_BAD_OUTPUT = 4,
    VOXC_KERNEL_FAILED = 5, /* a task, the launch callback or the device reported a failure */
    VOXC_BAD_SIZE = 6,      /* the network cannot take the inputs' open sizes */
    VOXC_TOO_LARGE = 7,     /* at those sizes, a tensor would pass the limit on elements */
    VOXC_BAD_INDEX = 8      /* an index that came from the data was out of range, so the outputs are of no use */
};

/* Does one task. `thread` is below the launch's `threads`, and no two tasks in progress have the same. */
typedef int32_t (*VoxcTask)(void *closure, int64_t task, int32_t thread);

/* Does tasks 0 to `tasks` - 1, in any order, and then returns: 0 if all of them did. */
typedef int32_t (*VoxcLaunch)(void *pool, int32_t threads, VoxcTask task, void *closure, int64_t tasks);

/* Called by voxc_run with each kernel's index before it starts, and with the number of kernels at the end. */
typedef void (*VoxcProfile)(void *profiler, int64_t kernel);

typedef struct {
    uint64_t size;          /* sizeof(VoxcContext) */
    VoxcLaunch launch;      /* null runs everything on the calling thread */
    void *pool;             /* passed to `launch` */
    int32_t threads;        /* at least 1 if there is a `launch` */
    int32_t reserved;       /* 0 */
    void *scratch;          /* host memory: one area for each thread, end to end */
    uint64_t scratch_bytes; /* of one area; a multiple of VOXC_ALIGNMENT */
    void *stream;           /* where a GPU's library queues its work; null is the default stream */
    VoxcProfile profile;    /* may be null */
    void *profiler;         /* passed to `profile` */
    void *const *bundled;   /* dlopen handles of the libraries that the manifest lists as bundled, in order */
} VoxcContext;

/* What the caller has to provide. With open sizes, voxc_description is for the typical ones. */
typedef struct {
    uint64_t size;
    uint64_t weights_bytes;
    uint64_t prepare_bytes; /* of `packed`, for voxc_prepare */
    uint64_t packed_bytes;  /* the first part of it, which is all that voxc_run reads */
    uint64_t arena_bytes;
    uint64_t scratch_bytes; /* for each thread */
    int64_t kernel_count;
    int64_t input_count;
    int64_t output_count;
    const DLTensor *inputs; /* complete but for `data` */
    const DLTensor *outputs;
} VoxcDescription;

extern const int32_t voxc_interface_version;
extern const VoxcDescription voxc_description;

/* `weights`, `packed` and `arena` are uint8 tensors of one dimension, so that each tells its size and its device. */

/* Fills `packed`. The weights are not needed afterwards. */
int32_t voxc_prepare(const VoxcContext *context, const DLTensor *weights, const DLTensor *packed);

/* `inputs` and `outputs` are arrays in the description's order. An output must overlap nothing else.
 * Concurrent calls may share `packed`, and each needs its own arena and scratch. */
int32_t voxc_run(const VoxcContext *context, const DLTensor *packed, const DLTensor *arena, const DLTensor *inputs,
                 const DLTensor *outputs);

/* Whether the last voxc_run with this arena met an index out of range. After VOXC_BAD_INDEX, `which` (which may be
 * null) has its place in the manifest's `index_checks`. On a processor, voxc_run has already returned that status.
 * On a GPU only this function tells, and it waits for the context's stream.
 * A library whose manifest has no `index_checks` may lack this function. */
int32_t voxc_check_indices(const VoxcContext *context, const DLTensor *arena, int64_t *which);

/* Only with open sizes: writes the description for inputs of these shapes, of which it reads `ndim` and `shape`.
 * Only its tensors and `arena_bytes` differ from voxc_description. It points into itself, so it needs the `bytes` that
 * voxc_description_bytes gives, aligned as by malloc, and `inputs` must lie elsewhere.
 * After VOXC_BAD_SIZE, `unmet` (which may be null) has the number of the reason. voxc_run makes the same checks. */
int32_t voxc_describe(const DLTensor *inputs, VoxcDescription *description, uint64_t bytes, int64_t *unmet);
uint64_t voxc_description_bytes(void);

/* In the module's thread pool library: a VoxcLaunch that takes a null `pool`, and a VoxcProfile that writes the
 * monotonic clock's seconds to ((double *)profiler)[kernel]. Never unload that library: its threads stay. */
int32_t voxc_pool_launch(void *pool, int32_t threads, VoxcTask task, void *closure, int64_t tasks);
void voxc_pool_profile(void *profiler, int64_t kernel);

/* In a GPU's library, voxc_prepare and voxc_run only queue work on the context's stream, on the calling thread's
 * current device, where all their tensors must be. Keep the weights until that work has finished.
 *
 * A program with no CUDA runtime of its own can use the library's. These are the CUDA functions of like names, and
 * each returns a cudaError_t. After VOXC_KERNEL_FAILED, voxc_device_last_error gives the cause. */
int32_t voxc_device_current(int32_t *device);
int32_t voxc_device_select(int32_t device);
int32_t voxc_device_describe(int32_t device, int32_t *capability /* 90 for 9.0 */, char *name, uint64_t name_bytes);
int32_t voxc_device_owner(const void *address, int32_t *device /* -1 for the host */);
int32_t voxc_device_allocate(void **address, uint64_t bytes);
int32_t voxc_device_free(void *address);
int32_t voxc_device_copy(void *to, const void *from, uint64_t bytes, void *stream); /* queued, in any direction */
int32_t voxc_device_synchronize(void *stream);
int32_t voxc_device_event_create(void **event);
int32_t voxc_device_event_destroy(void *event);
int32_t voxc_device_event_record(void *event, void *stream);
int32_t voxc_device_event_wait(void *event, void *stream);
int32_t voxc_device_event_elapsed(float *milliseconds, void *start, void *end);
int32_t voxc_device_last_error(void);
const char *voxc_device_message(int32_t status);
/* A library from before module format 3 lacks the next nine. voxc_run allocates nothing and never waits, so it can be
 * captured. A capture binds only its own thread, and its end gives a graph that is ready to launch. */
int32_t voxc_device_free_bytes(uint64_t *bytes);
int32_t voxc_device_clear(void *address, uint64_t bytes, void *stream); /* queued */
int32_t voxc_device_stream_create(void **stream); /* one that does not wait for the default stream */
int32_t voxc_device_stream_destroy(void *stream);
int32_t voxc_device_capture_begin(void *stream);
int32_t voxc_device_capture_end(void *stream, void **graph);
int32_t voxc_device_capture_of(void *stream, uint64_t *capture /* 0 for none, and otherwise unique in the process */);
int32_t voxc_device_graph_launch(void *graph, void *stream);
int32_t voxc_device_graph_destroy(void *graph);
/* A VoxcProfile whose profiler is an array of handles: a stream, and then the event to record for each index. */
void voxc_device_profile(void *profiler, int64_t kernel);

#ifdef __cplusplus
}
#endif
#endif
