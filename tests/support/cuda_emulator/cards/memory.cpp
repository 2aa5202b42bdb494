/* Global memory, and the work that touches it. Fresh memory holds NaNs, lies against a protected page, and is itself
 * protected outside launches and copies.
 */
#include <sys/mman.h>

#include "cards.h"

namespace emulator {

const size_t PAGE = 4096, SHARED_BY_DEFAULT = 48 << 10;

struct Allocation { char *pages, *start; size_t mapped, bytes; int device; };
struct SharedLimit { const void *kernel; int device; size_t bytes; };

char failure[300];
static List<Allocation> allocations;
static List<SharedLimit> shared_limits;

/* While it lives, the current card's memory can be touched. */
struct Access : Lock {
    bool is_everywhere;
    void protect(int how) {
        for (Allocation &each : allocations)
            if (is_everywhere || each.device == current()) mprotect(each.pages, each.mapped, how);
    }
    Access(bool is_everywhere) : is_everywhere(is_everywhere) { protect(PROT_READ | PROT_WRITE); }
    ~Access() { protect(PROT_NONE); }
};

static Allocation *holding(const void *address) {
    for (Allocation &each : allocations)
        if (address >= each.start && address < each.start + each.bytes) return &each;
    return nullptr;
}

bool is_global(const void *address, size_t bytes) {
    const Allocation *found = holding(address);
    if (!found) return setting("EMULATED_HOST_MEMORY", 0);
    return (const char *)address + bytes <= found->start + found->bytes;
}

static bool is_untouched(const char *start, const char *end) {
    return start == end || (*start == (char)0xFF && !memcmp(start, start + 1, end - start - 1));
}

/* Of the bytes that share a page with an allocation. */
static bool are_margins_untouched() {
    for (Allocation &each : allocations)
        if (each.device == current() &&
            !(is_untouched(each.pages, each.start) && is_untouched(each.start + each.bytes, each.pages + each.mapped)))
            return false;
    return true;
}

static size_t card_bytes() { return current() == setting("EMULATED_FULL", -1) ? 0 : setting("EMULATED_MEMORY", 1L << 34); }

static size_t used_bytes() {
    size_t used = 0;
    for (Allocation &each : allocations) used += each.device == current() ? each.bytes : 0;
    return used;
}

static size_t free_bytes() { return card_bytes() - min(card_bytes(), used_bytes()); }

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

static cudaError_t perform(const Work &work) {
    Access access(!work.run);
    if (!work.run) {
        work.from ? memcpy(work.to, work.from, work.bytes) : memset(work.to, work.value, work.bytes);
        return cudaSuccess;
    }
    tally.launches++, cards_used |= 1 << current();
    if (cudaError_t error = work.run(work.launch)) return status(error);
    if (are_margins_untouched()) return cudaSuccess;
    strcpy(failure, "an illegal memory access was encountered: a kernel wrote beside an allocation");
    return status(cudaErrorIllegalAddress);
}

cudaError_t enqueue(const Launch &launch, cudaError_t (*run)(const Launch &), cudaStream_t stream) {
    if (!launch.blocks || launch.blocks >> 31 || !launch.threads || launch.threads > MOST_THREADS)
        return status(cudaErrorInvalidConfiguration);
    Lock lock;
    if (launch.shared_bytes > shared_limit(launch.kernel)) return status(cudaErrorInvalidValue);
    return submit({run, launch}, stream, true);
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int bytes) {
    if (size_t(bytes) > most_shared_bytes()) return status(cudaErrorInvalidValue);
    Lock lock;
    shared_limit(kernel) = bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
    Lock lock;
    if (outside_captures()) return last_error;
    if (bytes > free_bytes()) return status(cudaErrorMemoryAllocation);
    size_t mapped = (bytes + PAGE - 1) / PAGE * PAGE;
    char *pages = (char *)mmap(nullptr, mapped + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    char *start = setting("EMULATED_FENCE_BEFORE", 0) ? pages : pages + (mapped - bytes) / 64 * 64;
    mprotect(pages, mapped, PROT_READ | PROT_WRITE);
    memset(pages, 0xFF, mapped);
    mprotect(pages, mapped, PROT_NONE);
    allocations.add({pages, start, mapped, bytes, current()});
    tally.allocations++;
    *address = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    Lock lock;
    if (outside_captures()) return last_error;
    for (Allocation &each : allocations)
        if (each.start == address) {
            munmap(each.pages - PAGE, each.mapped + 2 * PAGE);
            each = allocations.items[--allocations.count];
            return cudaSuccess;
        }
    return status(cudaErrorInvalidValue);
}

cudaError_t cudaMemGetInfo(size_t *left, size_t *total) {
    Lock lock;
    *left = free_bytes(), *total = card_bytes();
    return cudaSuccess;
}

/* The host's memory here is all pageable, so a copy to or from it is synchronous. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int, cudaStream_t stream) {
    Lock lock;
    const void *ends[] = {to, from};
    for (const void *end : ends)
        if (holding(end) != holding((const char *)end + bytes - 1)) return status(cudaErrorInvalidValue);
    bool is_upload = !holding(from), is_download = !holding(to);
    tally.uploads += is_upload, tally.uploaded_bytes += is_upload * bytes;
    tally.downloads += is_download, tally.downloaded_bytes += is_download * bytes;
    tally.large_copies += (is_upload || is_download) && bytes >= large_bytes;
    return submit({nullptr, {}, to, from, bytes}, stream, !is_upload && !is_download);
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream) {
    Lock lock;
    if (!is_global(address, bytes)) return status(cudaErrorInvalidValue);
    return submit({nullptr, {}, address, nullptr, bytes, value}, stream, true);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *facts, const void *address) {
    Lock lock;
    Allocation *found = holding(address);
    *facts = {found ? cudaMemoryTypeDevice : 0, found ? (int)found->device : 0};
    return cudaSuccess;
}

extern "C" size_t emulated_used_bytes() {
    Lock lock;
    return used_bytes();
}
