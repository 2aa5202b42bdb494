/* CUDA's functions. Fresh device memory holds NaNs, lies against a protected page, and is itself protected outside
 * launches and copies.
 */
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

#include "emulator.h"

namespace emulator {

const size_t PAGE = 4096, SHARED_BY_DEFAULT = 48 << 10;

struct Allocation { char *pages, *start; size_t mapped, bytes; int device; };
struct SharedLimit { const void *kernel; int device; size_t bytes; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static thread_local cudaError_t last_error;
static thread_local long context; /* 0 for none, or 1 more than its GPU's number */
static int contexts_made;         /* a bit for each GPU */
static List<Allocation> allocations;
static List<SharedLimit> shared_limits;

struct Lock {
    Lock() { pthread_mutex_lock(&mutex); }
    ~Lock() { pthread_mutex_unlock(&mutex); }
};

/* While it lives, device memory can be touched. */
struct Access : Lock {
    static void protect(int how) {
        for (Allocation &each : allocations) mprotect(each.pages, each.mapped, how);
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

static int capability() { return setting("EMULATED_CAPABILITY", 90); }

static Allocation *holding(const void *address) {
    for (Allocation &each : allocations)
        if (address >= each.start && address < each.start + each.bytes) return &each;
    return nullptr;
}

bool is_global(const void *address, size_t bytes) {
    const Allocation *found = holding(address);
    return found && (const char *)address + bytes <= found->start + found->bytes;
}

/* Of the bytes that share a page with an allocation. */
static bool are_margins_untouched() {
    for (Allocation &each : allocations)
        for (char *byte = each.pages; byte < each.pages + each.mapped; byte++) {
            if (byte == each.start) byte += each.bytes - 1;
            else if (*byte != (char)0xFF) return false;
        }
    return true;
}

/* The most that a block can ask for. */
static size_t most_shared_bytes() {
    switch (capability()) {
        case 75: return 64 << 10;
        case 80: case 87: return 163 << 10;
        case 86: case 89: case 120: case 121: return 99 << 10;
        default: return MOST_SHARED;
    }
}

/* The dynamic shared memory that a kernel may be launched with, on the current GPU. */
static size_t &shared_limit(const void *kernel) {
    for (SharedLimit &limit : shared_limits)
        if (limit.kernel == kernel && limit.device == current()) return limit.bytes;
    shared_limits.add({kernel, current(), SHARED_BY_DEFAULT});
    return shared_limits.end()[-1].bytes;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int bytes) {
    if (size_t(bytes) > most_shared_bytes()) return status(cudaErrorInvalidValue);
    Lock lock;
    shared_limit(kernel) = bytes;
    return cudaSuccess;
}

cudaError_t emulated_launch(const void *kernel, unsigned blocks, unsigned threads, void **arguments, size_t count,
                            size_t shared_bytes, cudaStream_t stream) {
    if (!blocks || blocks >> 31 || !threads || threads > MOST_THREADS) return status(cudaErrorInvalidConfiguration);
    if (on_stream(stream)) return last_error;
    Access access;
    if (shared_bytes > shared_limit(kernel)) return status(cudaErrorInvalidValue);
    Launch launch = {kernel, blocks, threads, shared_bytes};
    for (size_t index = 0; index < count; index++) launch.arguments[index] = *(void **)arguments[index];
    if (cudaError_t error = run(launch)) return status(error);
    if (are_margins_untouched()) return cudaSuccess;
    strcpy(failure, "an illegal memory access was encountered: a kernel wrote beside an allocation");
    return status(cudaErrorIllegalAddress);
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
    if (bytes > (size_t)setting("EMULATED_MEMORY", 1L << 32)) return status(cudaErrorMemoryAllocation);
    size_t mapped = (bytes + PAGE - 1) / PAGE * PAGE;
    char *pages = (char *)mmap(nullptr, mapped + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    char *start = setting("EMULATED_FENCE_BEFORE", 0) ? pages : pages + (mapped - bytes) / 64 * 64;
    Access access;
    mprotect(pages, mapped, PROT_READ | PROT_WRITE);
    memset(pages, 0xFF, mapped);
    allocations.add({pages, start, mapped, bytes, current()});
    *address = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    Lock lock;
    for (Allocation &each : allocations)
        if (each.start == address) {
            munmap(each.pages - PAGE, each.mapped + 2 * PAGE);
            each = allocations.items[--allocations.count];
            return cudaSuccess;
        }
    return status(cudaErrorInvalidValue);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int, cudaStream_t stream) {
    if (on_stream(stream)) return last_error;
    Access access;
    const void *ends[] = {to, from};
    for (const void *end : ends)
        if (holding(end) != holding((const char *)end + bytes - 1)) return status(cudaErrorInvalidValue);
    memcpy(to, from, bytes);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *facts, const void *address) {
    Lock lock;
    Allocation *found = holding(address);
    *facts = {found ? cudaMemoryTypeDevice : 0, found ? (int)found->device : 0};
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *facts, int) {
    *facts = {"the emulator", capability() / 10, capability() % 10};
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current();
    return status(setting("EMULATED_STATUS", 0));
}

cudaError_t cudaSetDevice(int device) {
    if (device >> 1) return status(cudaErrorInvalidValue);
    context = device + 1;
    contexts_made |= 1 << device;
    return cudaSuccess;
}

/* The driver's cuCtxGetCurrent and cuCtxSetCurrent, under names that the library exports. */
#define EXPORTED extern "C" __attribute__((visibility("default")))
EXPORTED int voxc_device_emulated_get_context(long *found) { return *found = context, 0; }
EXPORTED int voxc_device_emulated_set_context(long given) { return context = given, 0; }
EXPORTED int voxc_device_emulated_contexts_made() { return contexts_made; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return on_stream(stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t, unsigned) { return on_stream(stream); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = (double *)malloc(sizeof(double)), **event = NAN, cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = *end - *start;
    return status(isnan(*milliseconds) ? cudaErrorInvalidResourceHandle : 0);
}

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorIllegalAddress || error == cudaErrorLaunchFailure ? failure : "an emulated error";
}
