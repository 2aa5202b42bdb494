/* Enough of CUDA to run generated kernels on a processor, for tests.
 *
 * Each thread of a block is a fiber that runs alone until the next barrier, in an order that is reversed from block to
 * block, so a missing barrier reads what is not written yet or is overwritten already. Fresh memory holds NaNs. Device
 * memory lies against a protected page, and is itself protected outside launches and copies. A bad address, an index
 * outside an array, a misaligned vector or a barrier that only some threads reach fails the launch.
 *
 * Variables: EMULATED_STATUS (of every first call), EMULATED_CAPABILITY, EMULATED_MEMORY (the largest allocation),
 * EMULATED_STREAM (the only one that may be used) and EMULATED_FENCE_BEFORE (which side the protected page is on).
 * There are two GPUs, and EMULATED_DEVICE is that of a thread which has no context yet.
 */
#pragma once
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("emulated_shared")))
#define alignas(bytes) __attribute__((aligned(bytes)))

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
#define make_float2(...) (float2{__VA_ARGS__})
#define make_float4(...) (float4{__VA_ARGS__})
#define make_double2(...) (double2{__VA_ARGS__})
#define make_int2(...) (int2{__VA_ARGS__})
#define make_int4(...) (int4{__VA_ARGS__})
template <typename T> static inline T min(T a, T b) { return b < a ? b : a; }
template <typename T> static inline T max(T a, T b) { return a < b ? b : a; }
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }

struct dim3 {
    unsigned x;
    dim3(unsigned x = 1) : x(x) {}
};
static dim3 threadIdx, blockIdx;

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInvalidResourceHandle = 400,
    cudaErrorIllegalAddress = 700,
    cudaErrorLaunchFailure = 719
};
enum { cudaMemcpyDefault = 4, cudaMemoryTypeDevice = 2, cudaMemoryTypeManaged = 3 };
typedef void *cudaStream_t;
typedef double *cudaEvent_t;
struct cudaDeviceProp { char name[256]; int major, minor; };
struct cudaPointerAttributes { int type, device; };

extern char __start_emulated_shared[], __stop_emulated_shared[];

namespace emulator {

const size_t PAGE = 4096, STACK = 64 << 10;
const int MOST_THREADS = 1024, MOST_ARGUMENTS = 64;
__shared__ alignas(16) char section_is_never_empty[16] __attribute__((used));

struct Allocation { char *pages, *start; size_t mapped, bytes; long device; Allocation *next; };
struct Fiber { jmp_buf place; bool exists, finished; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static thread_local cudaError_t last_error;
static thread_local long context; /* 0 for none, or 1 more than its GPU's number */
static int contexts_made;         /* a bit for each GPU */
static Allocation *allocations;
static Fiber fibers[MOST_THREADS];
static jmp_buf scheduler;
static sigjmp_buf fault;
static struct { const void *kernel; void *arguments[MOST_ARGUMENTS]; } running;

struct Lock {
    Lock() { pthread_mutex_lock(&mutex); }
    ~Lock() { pthread_mutex_unlock(&mutex); }
};

/* While it lives, device memory can be touched. */
struct Access : Lock {
    static void protect(int how) {
        for (Allocation *each = allocations; each; each = each->next) mprotect(each->pages, each->mapped, how);
    }
    Access() { protect(PROT_READ | PROT_WRITE); }
    ~Access() { protect(PROT_NONE); }
};

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

static int current() { return context ? context - 1 : setting("EMULATED_DEVICE", 0); }

static cudaError_t status(long code) { return code ? last_error = (cudaError_t)code : cudaSuccess; }

static cudaError_t on_stream(cudaStream_t stream) {
    return status(setting("EMULATED_STREAM", (long)stream) == (long)stream ? 0 : cudaErrorInvalidResourceHandle);
}

static Allocation *holding(const void *address) {
    for (Allocation *each = allocations; each; each = each->next)
        if (address >= each->start && address < each->start + each->bytes) return each;
    return nullptr;
}

static void yield() {
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void work() {
    /* Every parameter is a pointer, and a function ignores those that it has no name for. */
#define EIGHT(n) a[n], a[n + 1], a[n + 2], a[n + 3], a[n + 4], a[n + 5], a[n + 6], a[n + 7]
    for (void **a = running.arguments;; yield()) {
        ((void (*)(...))running.kernel)(EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56));
        fibers[threadIdx.x].finished = true;
    }
}

static void resume(unsigned thread) {
    static char *stacks = (char *)malloc(MOST_THREADS * STACK);
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (fibers[thread].exists) _longjmp(fibers[thread].place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK, 0, STACK};
    makecontext(&context, work, 0);
    fibers[thread].exists = true;
    setcontext(&context);
}

static cudaError_t run_blocks(unsigned blocks, unsigned threads) {
    if (sigsetjmp(fault, 1)) return cudaErrorIllegalAddress;
    bool has_barriers = true;
    for (unsigned block = blocks; block--;) {
        blockIdx.x = block;
        if (has_barriers) memset(__start_emulated_shared, 0xFF, __stop_emulated_shared - __start_emulated_shared);
        for (unsigned round = 0, finished = 0; finished < threads; has_barriers = round++) {
            if (finished) return cudaErrorLaunchFailure;
            for (unsigned turn = 0; turn < threads; turn++) {
                unsigned thread = block % 2 ? threads - 1 - turn : turn;
                fibers[thread].finished = false;
                resume(thread);
                finished += fibers[thread].finished;
            }
        }
    }
    for (Allocation *each = allocations; each; each = each->next)
        for (char *byte = each->pages; byte < each->pages + each->mapped; byte++) {
            if (byte == each->start) byte += each->bytes - 1;
            else if (*byte != (char)0xFF) return cudaErrorIllegalAddress;
        }
    return cudaSuccess;
}

}  // namespace emulator

static void __syncthreads() { emulator::yield(); }

template <size_t COUNT>
static cudaError_t cudaLaunchKernel(const void *kernel, dim3 blocks, dim3 threads, void *(&arguments)[COUNT], size_t,
                                    cudaStream_t stream) {
    using namespace emulator;
    static_assert(COUNT <= MOST_ARGUMENTS);
    if (!blocks.x || blocks.x >> 31 || !threads.x || threads.x > MOST_THREADS) return status(cudaErrorInvalidConfiguration);
    if (on_stream(stream)) return last_error;
    Access access;
    running.kernel = kernel;
    for (size_t index = 0; index < COUNT; index++) running.arguments[index] = *(void **)arguments[index];
    struct sigaction handler = {}, before[3];
    handler.sa_handler = [](int) { siglongjmp(fault, 1); };
    const int signals[] = {SIGSEGV, SIGILL, SIGTRAP};
    for (int index = 0; index < 3; index++) sigaction(signals[index], &handler, &before[index]);
    cudaError_t result = run_blocks(blocks.x, threads.x);
    for (int index = 0; index < 3; index++) sigaction(signals[index], &before[index], nullptr);
    if (result) memset(fibers, 0, sizeof fibers);
    return status(result);
}

static cudaError_t cudaMalloc(void **address, size_t bytes) {
    using namespace emulator;
    if (bytes > (size_t)setting("EMULATED_MEMORY", 1L << 32)) return status(cudaErrorMemoryAllocation);
    size_t mapped = (bytes + PAGE - 1) / PAGE * PAGE;
    char *pages = (char *)mmap(nullptr, mapped + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    char *start = setting("EMULATED_FENCE_BEFORE", 0) ? pages : pages + (mapped - bytes) / 64 * 64;
    Access access;
    mprotect(pages, mapped, PROT_READ | PROT_WRITE);
    memset(pages, 0xFF, mapped);
    allocations = new Allocation{pages, start, mapped, bytes, current(), allocations};
    *address = start;
    return cudaSuccess;
}

static cudaError_t cudaFree(void *address) {
    using namespace emulator;
    Lock lock;
    for (Allocation **link = &allocations, *each; (each = *link); link = &each->next)
        if (each->start == address) {
            munmap(each->pages - PAGE, each->mapped + 2 * PAGE);
            *link = each->next;
            delete each;
            return cudaSuccess;
        }
    return status(cudaErrorInvalidValue);
}

static cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int, cudaStream_t stream) {
    using namespace emulator;
    if (on_stream(stream)) return last_error;
    Access access;
    const void *ends[] = {to, from};
    for (const void *end : ends)
        if (holding(end) != holding((const char *)end + bytes - 1)) return status(cudaErrorInvalidValue);
    memcpy(to, from, bytes);
    return cudaSuccess;
}

static cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *facts, const void *address) {
    emulator::Lock lock;
    emulator::Allocation *found = emulator::holding(address);
    *facts = {found ? cudaMemoryTypeDevice : 0, found ? (int)found->device : 0};
    return cudaSuccess;
}

static cudaError_t cudaGetDeviceProperties(cudaDeviceProp *facts, int) {
    int capability = emulator::setting("EMULATED_CAPABILITY", 90);
    *facts = {"the emulator", capability / 10, capability % 10};
    return cudaSuccess;
}

static cudaError_t cudaGetDevice(int *device) {
    *device = emulator::current();
    return emulator::status(emulator::setting("EMULATED_STATUS", 0));
}

static cudaError_t cudaSetDevice(int device) {
    if (device >> 1) return emulator::status(cudaErrorInvalidValue);
    emulator::context = device + 1;
    emulator::contexts_made |= 1 << device;
    return cudaSuccess;
}

/* The driver's cuCtxGetCurrent and cuCtxSetCurrent, under names that the library exports. */
extern "C" int voxc_device_emulated_get_context(long *context) { return *context = emulator::context, 0; }
extern "C" int voxc_device_emulated_set_context(long context) { return emulator::context = context, 0; }
extern "C" int voxc_device_emulated_contexts_made() { return emulator::contexts_made; }

static cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return emulator::on_stream(stream); }
static cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t, unsigned) { return emulator::on_stream(stream); }
static cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = new double(NAN), cudaSuccess; }
static cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

static cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return cudaSuccess;
}

static cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = *end - *start;
    return emulator::status(isnan(*milliseconds) ? cudaErrorInvalidResourceHandle : 0);
}

static cudaError_t cudaGetLastError() {
    cudaError_t error = emulator::last_error;
    emulator::last_error = cudaSuccess;
    return error;
}

static const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorIllegalAddress ? "an illegal memory access was encountered" : "an emulated error";
}
