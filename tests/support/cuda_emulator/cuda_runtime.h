/* Enough of CUDA to run generated kernels on a processor, for tests. core/emulator.h says how it works.
 *
 * Variables: EMULATED_STATUS (of every first call), EMULATED_CAPABILITY, EMULATED_MEMORY (the bytes of each card),
 * EMULATED_FULL (a card that has no free memory), EMULATED_DRIVER (its version of CUDA),
 * EMULATED_HOST_MEMORY (whether the host's memory stands in for global memory),
 * EMULATED_STREAM (the only one that may be used), EMULATED_FENCE_BEFORE (which side the protected page is on) and
 * EMULATED_COUNTS (a file that gets a line for each launch of a module that nvcc-counting built).
 * There are EMULATED_GPUS cards (2), and EMULATED_DEVICE is that of a thread which has no context yet.
 */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline)) /* so that each use counts as an instruction of its own */
#define __ldg(address) (*(address))
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("emulated_shared")))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)

#define EMULATED_VECTORS(name, type)                              \
    struct alignas(2 * sizeof(type)) name##2 { type x, y; };      \
    struct alignas(sizeof(type) < 4 ? 4 * sizeof(type) : 16) name##4 { type x, y, z, w; };
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(double, double)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(longlong, long long)
EMULATED_VECTORS(uint, unsigned)
EMULATED_VECTORS(ushort, unsigned short)

/* Through a variable, so that g++ stores the vector in one access, as a GPU does. */
#define EMULATED_MAKE(type, ...) ({ type made_vector = {__VA_ARGS__}; made_vector; })
#define make_float2(...) EMULATED_MAKE(float2, __VA_ARGS__)
#define make_float4(...) EMULATED_MAKE(float4, __VA_ARGS__)
#define make_double2(...) EMULATED_MAKE(double2, __VA_ARGS__)
#define make_int2(...) EMULATED_MAKE(int2, __VA_ARGS__)
#define make_int4(...) EMULATED_MAKE(int4, __VA_ARGS__)
#define make_longlong2(...) EMULATED_MAKE(longlong2, __VA_ARGS__)
#define make_longlong4(...) EMULATED_MAKE(longlong4, __VA_ARGS__)
#define make_uint2(...) EMULATED_MAKE(uint2, __VA_ARGS__)
#define make_uint4(...) EMULATED_MAKE(uint4, __VA_ARGS__)
#define make_ushort2(...) EMULATED_MAKE(ushort2, __VA_ARGS__)
#define make_ushort4(...) EMULATED_MAKE(ushort4, __VA_ARGS__)

template <typename T> static inline T min(T a, T b) { return b < a ? b : a; }
template <typename T> static inline T max(T a, T b) { return a < b ? b : a; }
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }

struct dim3 {
    unsigned x;
    constexpr dim3(unsigned x = 1) : x(x) {}
};

/* Constants to a kernel, so that reading them is not instrumented. The core writes them under other names. */
struct EmulatedIndex { unsigned x; };
extern const EmulatedIndex threadIdx asm("emulated_thread"), blockIdx asm("emulated_block"), gridDim asm("emulated_blocks");
extern char *const emulated_dynamic_shared;

void __syncthreads();

#ifdef EMULATED_COUNTING
static const char emulated_with_branches __attribute__((used)) = 0; /* cuda_counts.py looks for it */
#endif

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInvalidDevice = 101,
    cudaErrorInvalidResourceHandle = 400,
    cudaErrorIllegalAddress = 700,
    cudaErrorLaunchFailure = 719,
    cudaErrorIllegalState = 401,
    cudaErrorStreamCaptureUnsupported = 900,
    cudaErrorStreamCaptureInvalidated = 901,
    cudaErrorStreamCaptureIsolation = 905,
    cudaErrorCapturedEvent = 907
};
enum { cudaMemcpyDefault = 4, cudaMemoryTypeDevice = 2, cudaMemoryTypeManaged = 3, cudaStreamNonBlocking = 1 };
enum cudaStreamCaptureMode { cudaStreamCaptureModeThreadLocal = 1 };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive, cudaStreamCaptureStatusInvalidated };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
typedef void *cudaStream_t;
typedef struct EmulatedEvent *cudaEvent_t;
typedef struct EmulatedGraph *cudaGraph_t, *cudaGraphExec_t;
struct cudaDeviceProp { char name[256]; int major, minor; };
struct cudaPointerAttributes { int type, device; };

const size_t EMULATED_ARGUMENTS = 64;
cudaError_t emulated_launch(const void *kernel, unsigned blocks, unsigned threads, void **arguments, size_t count,
                            size_t shared_bytes, cudaStream_t stream);

template <size_t COUNT>
static cudaError_t cudaLaunchKernel(const void *kernel, dim3 blocks, dim3 threads, void *(&arguments)[COUNT],
                                    size_t shared_bytes, cudaStream_t stream) {
    static_assert(COUNT <= EMULATED_ARGUMENTS);
    return emulated_launch(kernel, blocks.x, threads.x, arguments, COUNT, shared_bytes, stream);
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value);
cudaError_t cudaMalloc(void **address, size_t bytes);
cudaError_t cudaFree(void *address);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, cudaStream_t stream);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *facts, const void *address);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *facts, int device);
cudaError_t cudaGetDevice(int *device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreate(cudaEvent_t *event);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end);
cudaError_t cudaMemGetInfo(size_t *left, size_t *total);
cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph);
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *state, unsigned long long *number);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph);
cudaError_t cudaGetLastError();
const char *cudaGetErrorString(cudaError_t error);
