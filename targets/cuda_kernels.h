/* What the generated CUDA kernels need, and the functions with which a runtime manages the device. */
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math_constants.h>
#include <stdint.h>
#include <stdio.h>

#include "cuda_warp.h"
#include "voxc.h"

typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;

/* TVM's analyser would fail on the cast of an index that may be negative. */
static __device__ __forceinline__ bool voxc_below(int index, int size) { return (uint)index < (uint)size; }

static __device__ __forceinline__ int voxc_opaque(int index) {
    asm volatile("" : "+r"(index));
    return index;
}

static __device__ __forceinline__ int64_t voxc_opaque(int64_t offset) {
    return (uint64_t)voxc_opaque((int)(offset >> 32)) << 32 | (uint)voxc_opaque((int)offset);
}

/* For a number and a divisor below 2^31, by the reciprocal 2^62 / divisor + 1. Dividing takes 20 instructions, and this 3. */
static __device__ __forceinline__ uint voxc_quotient(uint number, int64_t reciprocal) {
    return ((uint64_t)number * (uint)(reciprocal >> 32) + ((uint64_t)number * (uint)reciprocal >> 32)) >> 30;
}

/* Aligned accesses of 4, 8 and 16 bytes, to and from registers. `read` is for what no thread of the launch writes. */
#define VOXC_ACCESSES(bytes, Vector)                                                                                    \
    static __device__ __forceinline__ void voxc_read_##bytes(uint32_t *words, const void *from) {                       \
        *(Vector *)words = __ldg((const Vector *)from);                                                                 \
    }                                                                                                                   \
    static __device__ __forceinline__ void voxc_load_##bytes(uint32_t *words, const void *from) {                       \
        *(Vector *)words = *(const Vector *)from;                                                                       \
    }                                                                                                                   \
    static __device__ __forceinline__ void voxc_store_##bytes(void *to, const uint32_t *words) {                        \
        *(Vector *)to = *(const Vector *)words;                                                                         \
    }

VOXC_ACCESSES(4, uint)
VOXC_ACCESSES(8, uint2)
VOXC_ACCESSES(16, uint4)

#ifndef VOXC_NARROW_BELOW /* a test lowers it, so that small tensors take the kernels with 64-bit indices */
#define VOXC_NARROW_BELOW INT32_MAX
#endif
static inline bool voxc_fits(int64_t size) { return size < VOXC_NARROW_BELOW; }

template <typename Kernel, typename... Values>
static int32_t launch(const VoxcContext *context, Kernel kernel, int64_t blocks, uint threads, int shared_bytes,
                      Values... values) {
    if (blocks <= 0) return cudaSuccess;
    if (shared_bytes) { /* A kernel must ask for more than 48 KB, its static arrays included, and on each GPU. */
        cudaError_t status = cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
        if (status != cudaSuccess) return status;
    }
    dim3 grid(blocks <= INT32_MAX ? blocks : 0); /* CUDA refuses an empty one */
    void *arguments[] = {&values...};
    return cudaLaunchKernel((const void *)kernel, grid, dim3(threads), arguments, shared_bytes, (cudaStream_t)context->stream);
}

int32_t voxc_device_current(int32_t *device) { return cudaGetDevice(device); }

int32_t voxc_device_select(int32_t device) { return cudaSetDevice(device); }

int32_t voxc_device_describe(int32_t device, int32_t *capability, char *name, uint64_t name_bytes) {
    cudaDeviceProp facts;
    cudaError_t status = cudaGetDeviceProperties(&facts, device);
    if (status != cudaSuccess) return status;
    *capability = 10 * facts.major + facts.minor;
    snprintf(name, name_bytes, "%s", facts.name);
    return cudaSuccess;
}

int32_t voxc_device_owner(const void *address, int32_t *device) {
    cudaPointerAttributes facts;
    cudaError_t status = cudaPointerGetAttributes(&facts, address);
    if (status != cudaSuccess) return status;
    *device = facts.type == cudaMemoryTypeDevice || facts.type == cudaMemoryTypeManaged ? facts.device : -1;
    return cudaSuccess;
}

int32_t voxc_device_allocate(void **address, uint64_t bytes) { return cudaMalloc(address, bytes); }

int32_t voxc_device_free(void *address) { return cudaFree(address); }

int32_t voxc_device_copy(void *to, const void *from, uint64_t bytes, void *stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, (cudaStream_t)stream);
}

int32_t voxc_device_synchronize(void *stream) { return cudaStreamSynchronize((cudaStream_t)stream); }

int32_t voxc_device_event_create(void **event) { return cudaEventCreate((cudaEvent_t *)event); }

int32_t voxc_device_event_destroy(void *event) { return cudaEventDestroy((cudaEvent_t)event); }

int32_t voxc_device_event_record(void *event, void *stream) {
    return cudaEventRecord((cudaEvent_t)event, (cudaStream_t)stream);
}

int32_t voxc_device_event_wait(void *event, void *stream) {
    return cudaStreamWaitEvent((cudaStream_t)stream, (cudaEvent_t)event, 0);
}

int32_t voxc_device_event_elapsed(float *milliseconds, void *start, void *end) {
    return cudaEventElapsedTime(milliseconds, (cudaEvent_t)start, (cudaEvent_t)end);
}

int32_t voxc_device_free_bytes(uint64_t *bytes) {
    size_t left = 0, total = 0;
    cudaError_t status = cudaMemGetInfo(&left, &total);
    *bytes = left;
    return status;
}

int32_t voxc_device_clear(void *address, uint64_t bytes, void *stream) {
    return cudaMemsetAsync(address, 0, bytes, (cudaStream_t)stream);
}

int32_t voxc_device_stream_create(void **stream) {
    return cudaStreamCreateWithFlags((cudaStream_t *)stream, cudaStreamNonBlocking);
}

int32_t voxc_device_stream_destroy(void *stream) { return cudaStreamDestroy((cudaStream_t)stream); }

int32_t voxc_device_capture_begin(void *stream) {
    return cudaStreamBeginCapture((cudaStream_t)stream, cudaStreamCaptureModeThreadLocal);
}

int32_t voxc_device_capture_end(void *stream, void **graph) {
    cudaGraph_t captured;
    cudaError_t status = cudaStreamEndCapture((cudaStream_t)stream, &captured);
    if (status != cudaSuccess) return status;
    status = cudaGraphInstantiateWithFlags((cudaGraphExec_t *)graph, captured, 0);
    cudaGraphDestroy(captured);
    return status;
}

int32_t voxc_device_capture_of(void *stream, uint64_t *capture) {
    cudaStreamCaptureStatus state = cudaStreamCaptureStatusNone;
    unsigned long long number = 0;
    cudaError_t status = cudaStreamGetCaptureInfo((cudaStream_t)stream, &state, &number);
    *capture = state == cudaStreamCaptureStatusActive ? number + 1 : 0;
    return status;
}

int32_t voxc_device_graph_launch(void *graph, void *stream) {
    return cudaGraphLaunch((cudaGraphExec_t)graph, (cudaStream_t)stream);
}

int32_t voxc_device_graph_destroy(void *graph) { return cudaGraphExecDestroy((cudaGraphExec_t)graph); }

void voxc_device_profile(void *profiler, int64_t kernel) {
    void **stream_and_events = (void **)profiler;
    voxc_device_event_record(stream_and_events[1 + kernel], stream_and_events[0]);
}

int32_t voxc_device_last_error(void) { return cudaGetLastError(); }

const char *voxc_device_message(int32_t status) { return cudaGetErrorString((cudaError_t)status); }
