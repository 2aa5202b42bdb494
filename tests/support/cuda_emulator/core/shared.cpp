/* Shared memory remembers who last wrote and read each pair of bytes, and when. Two accesses that no barrier orders
 * are an error, in whichever order they ran, unless both are reads.
 */
#include "emulator.h"

extern char __start_emulated_shared[], __stop_emulated_shared[];

namespace emulator {

const size_t CELL_BYTES = 2, MARGIN = 256 << 10;
const uint16_t SEVERAL_LANES = 1 << 14, IN_FLIGHT = 1 << 15, THREAD_BITS = MOST_THREADS - 1;

struct Stamp { uint32_t time, who; };
struct Cell { Stamp written, read; };

__shared__ alignas(16) char section_is_never_empty[16] __attribute__((used));
/* With a margin on each side, in which an index out of range is still known to mean shared memory. */
static alignas(1024) char dynamic[MARGIN + MOST_SHARED + MARGIN];
static size_t dynamic_bytes;
static Cell *static_cells, dynamic_cells[MOST_SHARED / CELL_BYTES];
/* The clock ticks at each barrier. */
static uint32_t now, block_started, block_ordered, warp_ordered[MOST_THREADS / LANES];

static size_t static_bytes() { return __stop_emulated_shared - __start_emulated_shared; }
static bool is_static(const void *address) { return uintptr_t(address) - uintptr_t(__start_emulated_shared) < static_bytes(); }
static bool is_near_dynamic(const void *address) { return uintptr_t(address) - uintptr_t(dynamic) < sizeof dynamic; }

void start_shared(size_t bytes) {
    if (!static_cells) static_cells = (Cell *)calloc(static_bytes() / CELL_BYTES + 8, sizeof(Cell));
    dynamic_bytes = bytes;
}

void forget_shared() { block_started = block_ordered = ++now; }
void order_block() { block_ordered = ++now; }
void order_warp() { warp_ordered[thread / LANES] = ++now; }

static bool is_of_this_warp(Stamp stamp) { return (stamp.who & THREAD_BITS) / LANES == thread / LANES; }

static bool is_ordered(Stamp earlier) {
    return earlier.time < block_ordered || earlier.who == thread ||
           (is_of_this_warp(earlier) && earlier.time < warp_ordered[thread / LANES]);
}

static Cell after(Use use, Cell cell, const char *kind, long offset) {
    const bool reads = use == READ || use == WARP_READ, is_written = cell.written.time >= block_started;
    auto refuse = [&](const char *reason, Stamp other) {
        char format[200] = "%s byte %ld of %s shared memory, ";
        fail(cudaErrorIllegalAddress, strcat(format, reason), reads ? "reads" : "writes", offset, kind, other.who & THREAD_BITS);
    };
    if (use == END_COPY) return {{now, thread}, cell.read};
    if (reads && !is_written) refuse("which was never written", cell.written);
    if (is_written && cell.written.who & IN_FLIGHT) refuse("before thread %u has waited for its copy there", cell.written);
    if (!is_ordered(cell.written)) refuse("which thread %u wrote with no barrier between", cell.written);
    if (!reads) {
        if (!is_ordered(cell.read)) refuse("which thread %u or its warp read with no barrier between", cell.read);
        return {{now, thread | (use == START_COPY ? IN_FLIGHT : 0)}, cell.read};
    }
    /* Warps run one after another, so one reader from an earlier warp stands for all of them. */
    const bool is_alone = is_ordered(cell.read);
    if (is_alone || is_of_this_warp(cell.read)) cell.read = {now, thread | (is_alone && use == READ ? 0 : SEVERAL_LANES)};
    return cell;
}

void use_shared(Use use, const void *address, size_t bytes) {
    const bool in_static = is_static(address);
    if (!in_static && !is_near_dynamic(address)) fail(cudaErrorIllegalAddress, "gives an address outside shared memory");
    const char *kind = in_static ? "static" : "dynamic";
    const long offset = (const char *)address - (in_static ? __start_emulated_shared : dynamic + MARGIN);
    const size_t size = in_static ? static_bytes() : dynamic_bytes;
    if (offset < 0 || offset + bytes > size)
        fail(cudaErrorIllegalAddress, "touches byte %ld of %s shared memory, which has %zu", offset, kind, size);
    Cell *cells = (in_static ? static_cells : dynamic_cells) + offset / CELL_BYTES;
    /* The cells of one access mostly have the same history, which is then judged once. */
    for (size_t index = 0; index * CELL_BYTES < bytes;) {
        const Cell before = cells[index], changed = after(use, before, kind, offset + index * CELL_BYTES);
        do cells[index++] = changed;
        while (index * CELL_BYTES < bytes && !memcmp(&cells[index], &before, sizeof before));
    }
}

static inline void on_access(Use use, Place place, const void *address, size_t bytes) {
    if (is_static(address) || is_near_dynamic(address)) {
        if (is_counting) trace(use == READ ? SHARED_LOAD : SHARED_STORE, place, address, bytes);
        use_shared(use, address, bytes);
    } else if (is_counting && is_global(address, bytes))
        trace(use == READ ? GLOBAL_LOAD : GLOBAL_STORE, place, address, bytes);
}

}  // namespace emulator

extern char *const emulated_dynamic_shared = emulator::dynamic + emulator::MARGIN;

/* What -fsanitize=thread calls before each access. */
#define HOOKS(suffix, bytes, ...)                                                                                          \
    extern "C" void __tsan_read##suffix(void *address, ##__VA_ARGS__) { on_access(emulator::READ, CALLER, address, bytes); } \
    extern "C" void __tsan_write##suffix(void *address, ##__VA_ARGS__) { on_access(emulator::WRITE, CALLER, address, bytes); }
HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 16)
HOOKS(_range, bytes, size_t bytes)
extern "C" void __tsan_init() {}
