/* Shared memory remembers who last wrote and read each pair of bytes, and when. Two accesses that no barrier orders
 * are an error, in whichever order they ran, unless both read or both store the same value.
 */
#include "emulator.h"

extern char __start_emulated_shared[], __stop_emulated_shared[];

namespace emulator {

const size_t CELL_BYTES = 2, MARGIN = 256 << 10;
const uint16_t SEVERAL_THREADS = 1 << 14, IN_FLIGHT = 1 << 15, THREAD_BITS = MOST_THREADS - 1;

struct Stamp { uint32_t time, who; };
struct Cell { Stamp written, read; };
/* A hook runs before its store, so the value is compared only when the thread stops. */
struct Rewrite { const char *address; char before[CELL_BYTES]; Stamp other; };

__shared__ alignas(16) char section_is_never_empty[16] __attribute__((used));
/* With a margin on each side, in which an index out of range is still known to mean shared memory. */
static alignas(1024) char dynamic[MARGIN + MOST_SHARED + MARGIN];
static size_t dynamic_bytes;
static Cell *static_cells, dynamic_cells[MOST_SHARED / CELL_BYTES];
static List<Rewrite> rewrites;
/* The clock ticks at each barrier. */
static uint32_t now, block_started, block_ordered, warp_ordered[MOST_THREADS / LANES];

static size_t static_bytes() { return __stop_emulated_shared - __start_emulated_shared; }
static bool is_static(const void *address) { return uintptr_t(address) - uintptr_t(__start_emulated_shared) < static_bytes(); }
static bool is_shared(const void *address) { return is_static(address) || uintptr_t(address) - uintptr_t(dynamic) < sizeof dynamic; }
static const char *start_of(const void *address) { return is_static(address) ? __start_emulated_shared : dynamic + MARGIN; }
static const char *kind_of(const void *address) { return is_static(address) ? "static" : "dynamic"; }

void start_shared(size_t bytes) {
    if (!static_cells) static_cells = (Cell *)calloc(static_bytes() / CELL_BYTES + 8, sizeof(Cell));
    dynamic_bytes = bytes;
    rewrites.count = 0;
}

void forget_shared() { block_started = block_ordered = ++now; }
void order_block() { block_ordered = ++now; }
void order_warp() { warp_ordered[thread / LANES] = ++now; }

static bool is_same(Stamp one, Stamp other) { return one.time == other.time && one.who == other.who; }
static bool is_same(Cell one, Cell other) { return is_same(one.written, other.written) && is_same(one.read, other.read); }
static bool is_of_this_warp(Stamp stamp) { return (stamp.who & THREAD_BITS) / LANES == thread / LANES; }

static bool is_ordered(Stamp earlier) {
    return earlier.time < block_ordered || earlier.who == thread ||
           (is_of_this_warp(earlier) && earlier.time < warp_ordered[thread / LANES]);
}

[[noreturn]] static void refuse(const char *verb, const char *address, const char *reason, Stamp other) {
    char format[200] = "%s byte %td of %s shared memory, ";
    fail(cudaErrorIllegalAddress, strcat(format, reason), verb, address - start_of(address), kind_of(address),
         other.who & THREAD_BITS);
}

void check_rewrites() {
    for (const Rewrite &rewrite : rewrites)
        if (memcmp(rewrite.address, rewrite.before, CELL_BYTES))
            refuse("changes", rewrite.address, "which thread %u wrote with no barrier between", rewrite.other);
    rewrites.count = 0;
}

/* What the cell remembers after this use of it. */
static Cell after(Use use, Cell cell, const char *address) {
    if (use == END_COPY) return {{now, thread}, cell.read};
    const bool reads = use == READ || use == WARP_READ, is_written = cell.written.time >= block_started;
    const char *verb = reads ? "reads" : "writes";
    if (reads && !is_written) refuse(verb, address, "which was never written", cell.written);
    if (is_written && cell.written.who & IN_FLIGHT)
        refuse(verb, address, "before thread %u has waited for its copy there", cell.written);
    if (!reads && !is_ordered(cell.read))
        refuse(verb, address, "which thread %u or its warp read with no barrier between", cell.read);
    if (!is_ordered(cell.written)) {
        if (use != WRITE) refuse(verb, address, "which thread %u wrote with no barrier between", cell.written);
        rewrites.add({address, {address[0], address[1]}, cell.written});
        return {{cell.written.time, cell.written.who | SEVERAL_THREADS}, cell.read};
    }
    if (!reads) return {{now, thread | (use == START_COPY ? IN_FLIGHT : 0)}, cell.read};
    /* Warps run one after another, so one reader from an earlier warp stands for all of them. */
    const bool is_alone = is_ordered(cell.read);
    if (is_alone || is_of_this_warp(cell.read)) cell.read = {now, thread | (is_alone && use == READ ? 0 : SEVERAL_THREADS)};
    return cell;
}

void use_shared(Use use, const void *address, size_t bytes) {
    if (!is_shared(address)) fail(cudaErrorIllegalAddress, "gives an address outside shared memory");
    const long offset = (const char *)address - start_of(address);
    const size_t size = is_static(address) ? static_bytes() : dynamic_bytes;
    if (offset < 0 || offset + bytes > size)
        fail(cudaErrorIllegalAddress, "touches byte %ld of %s shared memory, which has %zu", offset, kind_of(address), size);
    Cell *cells = (is_static(address) ? static_cells : dynamic_cells) + offset / CELL_BYTES;
    Cell before, changed;
    for (size_t index = 0; index * CELL_BYTES < bytes; index++) {
        /* The cells of one read mostly have the same history, which is then judged once. */
        if (!index || use == WRITE || !is_same(cells[index], before))
            changed = after(use, before = cells[index], (const char *)address + index * CELL_BYTES);
        cells[index] = changed;
    }
}

template <Use use> __attribute__((noinline, flatten)) static void on_access(Place place, const void *address, size_t bytes) {
    if (is_shared(address)) {
        if (is_counting) trace(use == READ ? SHARED_LOAD : SHARED_STORE, place, address, bytes);
        use_shared(use, address, bytes);
    } else if (is_counting && is_global(address, bytes))
        trace(use == READ ? GLOBAL_LOAD : GLOBAL_STORE, place, address, bytes);
}

}  // namespace emulator

extern char *const emulated_dynamic_shared = emulator::dynamic + emulator::MARGIN;

/* What -fsanitize=thread calls before each access. Most are to a thread's own arrays, and return at once. */
#define HOOK(name, use, bytes, ...)                                                                      \
    extern "C" void name(void *address, ##__VA_ARGS__) {                                                 \
        if (!emulator::is_local(address)) emulator::on_access<emulator::use>(CALLER, address, bytes);    \
    }
#define HOOKS(suffix, ...) HOOK(__tsan_read##suffix, READ, __VA_ARGS__) HOOK(__tsan_write##suffix, WRITE, __VA_ARGS__)
HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 16)
HOOKS(_range, bytes, size_t bytes)
extern "C" void __tsan_init() {}
