/* The emulator's core, which is compiled once, with optimisation, and linked into each module. The cards are in
 * ../cards/, a shared library, so that all modules of a process see the same memory and streams.
 *
 * Each thread of a block is a fiber. A warp runs alone until the block's next barrier, and each of its lanes runs alone
 * until the warp's next instruction, which is then computed once for all of them. Every other block runs its warps and
 * lanes in reverse. g++ instruments the kernels as for its thread sanitizer, and the hooks in shared.cpp see each access.
 */
#pragma once
#include <string.h>

#include "../cuda_fp16.h"
#include "../cuda_runtime.h"
#include "../cuda_warp.h"

/* The instruction of the kernel that called this function, and the kernel's stack pointer. */
#define CALLER (emulator::Place{__builtin_return_address(0), __builtin_dwarf_cfa()})

namespace emulator {

const unsigned LANES = 32, MOST_THREADS = 1024, MOST_SHARED = 227 << 10;

struct Place { const void *code, *stack; };

/* Grows as needed. The core does without the C++ library, which is slow to compile and to link. */
template <typename Item> struct List {
    Item *items;
    size_t count, room;
    void add(const Item &item) {
        if (count == room) items = (Item *)realloc(items, (room = 2 * room + 16) * sizeof(Item));
        items[count++] = item;
    }
    Item *begin() const { return items; }
    Item *end() const { return items + count; }
};

/* blocks.cpp: the threads. */

struct Thread;
struct Instruction {
    const char *name;
    void (*run)(Thread *lanes);
    bool is_aligned; /* the lanes must reach the very same instruction, not only one of its kind */
};
struct Thread {
    void *stack;
    const Instruction *waits_at;
    const void *code;
    void *result;
    const void *operands[2];
};
struct Launch {
    const void *kernel;
    unsigned blocks, threads;
    size_t shared_bytes;
    void *arguments[EMULATED_ARGUMENTS];
};

extern unsigned thread asm("emulated_thread");
/* No power of two, so that the lanes' stacks fall in different sets of the cache. */
const size_t STACK = (128 << 10) + 9 * 64;
extern char *stacks;
inline bool is_local(const void *address) { return uintptr_t(address) - uintptr_t(stacks) < MOST_THREADS * STACK; }
cudaError_t run(const Launch &launch);
void run_with_warp(const Instruction &instruction, Place place, void *result, const void *first, const void *second);
size_t stack_depth(Place place);
[[noreturn]] void fail(cudaError_t error, const char *format, ...);

/* ../cards/: global memory, and CUDA's functions. */

#pragma GCC visibility push(default)
extern char failure[300];
bool is_global(const void *address, size_t bytes);
cudaError_t enqueue(const Launch &launch, cudaError_t (*run)(const Launch &), cudaStream_t stream);
#pragma GCC visibility pop

/* shared.cpp: who wrote and read each place of shared memory, and when. */

enum Use { READ, WARP_READ, WRITE, START_COPY, END_COPY };
void start_shared(size_t dynamic_bytes);
void forget_shared();
void order_block();
void order_warp();
void use_shared(Use use, const void *address, size_t bytes);
void check_rewrites();

/* warps.cpp: the functions of cuda_warp.h. */

void forget_copies(unsigned threads);

/* counts.cpp */

enum Step { BRANCH, SHARED_LOAD, SHARED_STORE, MATRIX_LOAD, SHARED_COPY, GLOBAL_LOAD, GLOBAL_STORE };
extern bool is_counting;
void start_counts();
void trace(Step step, Place place, const void *address, size_t bytes);
void count_requests();
void count_mma();
void end_block_counts();
void report_counts(const Launch &launch);

}  // namespace emulator
