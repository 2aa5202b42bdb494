/* Counts a launch's MMAs, bank conflicts and sectors.
 *
 * Lanes run one after another, and a GPU's run together. So each lane leaves a trace of its branches and accesses, and
 * the traces are replayed side by side: the lanes that are furthest behind in the code take the next step together.
 * Without optimisation g++ lays out code in the source's order, so lanes that part at a branch meet again after it.
 */
#include <dlfcn.h>
#include <stdio.h>

#include "emulator.h"

namespace emulator {

const unsigned BANKS = 32, BANK_BYTES = 4, SECTOR_BYTES = 32;

struct Event { const void *code; uintptr_t address; uint32_t depth; uint16_t bytes, step; };

bool is_counting;
static List<Event> traces[LANES];
static struct { long mmas, requests[GLOBAL_STORE + 1], costs[GLOBAL_STORE + 1], conflicts_between_mmas; } counts;
static struct { bool has_multiplied; long conflicts_since_mma; } warps[MOST_THREADS / LANES];

void start_counts() {
    counts = {};
    for (List<Event> &events : traces) events.count = 0;
    end_block_counts();
    is_counting = getenv("EMULATED_COUNTS");
}

void end_block_counts() { memset(warps, 0, sizeof warps); }

void trace(Step step, Place place, const void *address, size_t bytes) {
    traces[thread % LANES].add({place.code, uintptr_t(address), uint32_t(stack_depth(place)), uint16_t(bytes), uint16_t(step)});
}

/* The different units of memory that some lanes touch. */
struct Units {
    uintptr_t numbers[LANES * 16];
    unsigned count = 0;
    Units(const Event *const *lanes, unsigned lane_count, unsigned unit_bytes) {
        for (unsigned lane = 0; lane < lane_count; lane++)
            if (const Event *event = lanes[lane])
                for (uintptr_t unit = event->address / unit_bytes; unit * unit_bytes < event->address + event->bytes; unit++) add(unit);
    }
    void add(uintptr_t unit) {
        for (unsigned index = count; index--;)
            if (numbers[index] == unit) return;
        if (count == LANES * 16) fail(cudaErrorLaunchFailure, "has an access that is too wide to count");
        numbers[count++] = unit;
    }
};

/* Shared memory serves 128 bytes in a phase: a whole warp's accesses of up to 4 bytes, half a warp's of 8, or a
 * quarter's of 16. A phase takes one more turn for each further word that its fullest bank has to give.
 */
static long bank_conflicts(const Event *const *lanes, unsigned bytes) {
    const unsigned phase_lanes = bytes <= 4 ? LANES : bytes <= 8 ? LANES / 2 : LANES / 4;
    long conflicts = 0;
    for (unsigned first = 0; first < LANES; first += phase_lanes) {
        const Units words(lanes + first, phase_lanes, BANK_BYTES);
        unsigned in_bank[BANKS] = {}, turns = 1;
        for (unsigned index = 0; index < words.count; index++) turns = max(turns, ++in_bank[words.numbers[index] % BANKS]);
        conflicts += turns - 1;
    }
    return conflicts;
}

static void count_request(const Event &request, const Event *const *lanes) {
    const bool in_global = request.step == GLOBAL_LOAD || request.step == GLOBAL_STORE;
    const long cost = in_global ? Units(lanes, LANES, SECTOR_BYTES).count : bank_conflicts(lanes, request.bytes);
    counts.requests[request.step]++;
    counts.costs[request.step] += cost;
    if (!in_global) warps[thread / LANES].conflicts_since_mma += cost;
}

/* A lane inside a function is behind one that has returned from it. */
static bool is_behind(const Event &one, const Event &other) {
    return one.depth != other.depth ? one.depth > other.depth : one.code != other.code ? one.code < other.code : one.step < other.step;
}

void count_requests() {
    size_t replayed[LANES] = {};
    for (;;) {
        const Event *lanes[LANES], *next = nullptr;
        for (unsigned lane = 0; lane < LANES; lane++) {
            lanes[lane] = replayed[lane] < traces[lane].count ? traces[lane].items + replayed[lane] : nullptr;
            if (lanes[lane] && (!next || is_behind(*lanes[lane], *next))) next = lanes[lane];
        }
        if (!next) break;
        for (unsigned lane = 0; lane < LANES; lane++)
            if (lanes[lane] && !is_behind(*next, *lanes[lane])) replayed[lane]++;
            else lanes[lane] = nullptr;
        if (next->step != BRANCH) count_request(*next, lanes);
    }
    for (List<Event> &events : traces) events.count = 0;
}

void count_mma() {
    auto &warp = warps[thread / LANES];
    counts.mmas++;
    if (warp.has_multiplied) counts.conflicts_between_mmas += warp.conflicts_since_mma;
    warp = {true, 0};
}

/* A line of JSON, which names the kernel by its offset in the library. */
void report_counts(const Launch &launch) {
    if (!is_counting) return;
    is_counting = false;
    Dl_info library;
    dladdr(launch.kernel, &library);
    FILE *file = fopen(getenv("EMULATED_COUNTS"), "a");
    fprintf(file, "{\"kernel\": %td, \"mmas\": %ld, \"conflicts_between_mmas\": %ld",
            (const char *)launch.kernel - (const char *)library.dli_fbase, counts.mmas, counts.conflicts_between_mmas);
    const char *const names[][2] = {{"shared_loads", "load_conflicts"}, {"shared_stores", "store_conflicts"},
                                    {"ldmatrices", "ldmatrix_conflicts"}, {"copies", "copy_conflicts"},
                                    {"global_loads", "sectors_read"}, {"global_stores", "sectors_written"}};
    for (int step = SHARED_LOAD; step <= GLOBAL_STORE; step++)
        fprintf(file, ", \"%s\": %ld, \"%s\": %ld", names[step - SHARED_LOAD][0], counts.requests[step],
                names[step - SHARED_LOAD][1], counts.costs[step]);
    fputs("}\n", file);
    fclose(file);
}

}  // namespace emulator

/* What -fsanitize-coverage=trace-pc calls at the start of each basic block. */
extern "C" void __sanitizer_cov_trace_pc() {
    if (emulator::is_counting) trace(emulator::BRANCH, CALLER, nullptr, 0);
}
