/* Runs a launch's blocks, one after another, with a fiber for each thread. */
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "emulator.h"

/* Saves the registers that a call must keep, and the stack pointer in *from. Then it returns on the stack `to`. */
extern "C" void emulated_switch(void **from, void *to);

#if defined(__x86_64__)
const int SAVED_WORDS = 8, RETURN_WORD = 6; /* with a spare word, since a function starts 8 bytes off alignment */
asm(R"(.pushsection .text
emulated_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
.popsection)");
#elif defined(__aarch64__)
const int SAVED_WORDS = 20, RETURN_WORD = 1;
asm(R"(.pushsection .text
.balign 4
emulated_switch:
    stp x29, x30, [sp, -160]!
    stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
    stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]; ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
    ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
    ldp x29, x30, [sp], 160
    ret
.popsection)");
#else
#error "the emulator runs on x86-64 and AArch64"
#endif

namespace emulator {

unsigned thread, block asm("emulated_block"), blocks asm("emulated_blocks");
char *stacks;

static const Instruction BARRIER = {"__syncthreads"}, END = {"the kernel's end"};

static const Launch *running;
static Thread threads[MOST_THREADS];
static void *scheduler;
static unsigned last_to_run; /* of the warp's threads */
static int direction;
static sigjmp_buf failed;

void fail(cudaError_t error, const char *format, ...) {
    int length = snprintf(failure, sizeof failure, "%s: in block %u, thread %u ",
                          error == cudaErrorIllegalAddress ? "an illegal memory access was encountered" : "a launch failed",
                          block, thread);
    va_list values;
    va_start(values, format);
    vsnprintf(failure + length, sizeof failure - length, format, values);
    va_end(values);
    siglongjmp(failed, error);
}

static char *stack_top(unsigned number) { return stacks + (number + 1) * STACK; }

size_t stack_depth(Place place) { return stack_top(thread) - (const char *)place.stack; }

/* The warp's next lane runs or, after the last, the scheduler. */
static void wait_at(const Instruction &instruction) {
    check_rewrites();
    Thread &waiting = threads[thread];
    waiting.waits_at = &instruction;
    emulated_switch(&waiting.stack, thread == last_to_run ? scheduler : threads[thread += direction].stack);
}

void run_with_warp(const Instruction &instruction, Place place, void *result, const void *first, const void *second) {
    Thread &lane = threads[thread];
    lane.code = place.code, lane.result = result, lane.operands[0] = first, lane.operands[1] = second;
    wait_at(instruction);
}

static void run_thread() {
    /* Every parameter is a pointer, and a function ignores those that it has no name for. */
#define EIGHT(n) a[n], a[n + 1], a[n + 2], a[n + 3], a[n + 4], a[n + 5], a[n + 6], a[n + 7]
    void *const *a = running->arguments;
    ((void (*)(...))running->kernel)(EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56));
    wait_at(END);
}

static void check_same_stop(unsigned first, unsigned other) {
    const Instruction *instruction = threads[first].waits_at, *others = threads[other].waits_at;
    if (instruction == others && (!instruction->is_aligned || threads[first].code == threads[other].code)) return;
    thread = first;
    fail(cudaErrorLaunchFailure, "reaches %s, and thread %u reaches %s%s", instruction->name, other,
         instruction == others ? "another " : "", others->name);
}

/* Until its lanes reach the block's barrier, or their end. */
static void run_warp(unsigned first) {
    const unsigned last = min(first + LANES, running->threads) - 1;
    for (;;) {
        thread = direction > 0 ? first : last, last_to_run = direction > 0 ? last : first;
        emulated_switch(&scheduler, threads[thread].stack);
        for (unsigned other = first + 1; other <= last; other++) check_same_stop(first, other);
        thread = first;
        if (is_counting) count_requests();
        const Instruction &instruction = *threads[first].waits_at;
        if (!instruction.run) return;
        if (last - first + 1 < LANES)
            fail(cudaErrorLaunchFailure, "reaches %s in a warp of %u lanes", instruction.name, last - first + 1);
        instruction.run(threads + first);
    }
}

static void run_block() {
    const unsigned warps = (running->threads + LANES - 1) / LANES;
    for (unsigned number = 0; number < running->threads; number++) {
        void **saved = (void **)stack_top(number) - SAVED_WORDS;
        saved[RETURN_WORD] = (void *)run_thread;
        threads[number].stack = saved;
    }
    direction = block % 2 ? -1 : 1;
    forget_shared();
    forget_copies(running->threads);
    do {
        for (unsigned turn = 0; turn < warps; turn++) run_warp(LANES * (direction > 0 ? turn : warps - 1 - turn));
        for (unsigned warp = 1; warp < warps; warp++) check_same_stop(0, LANES * warp);
        order_block();
    } while (threads[0].waits_at == &BARRIER);
    if (is_counting) end_block_counts();
}

static cudaError_t run_blocks() {
    if (int error = sigsetjmp(failed, 1)) return (cudaError_t)error;
    for (block = blocks = running->blocks; block--;) run_block();
    return cudaSuccess;
}

static void on_signal(int signal) {
    fail(cudaErrorIllegalAddress,
         signal == SIGSEGV ? "touches memory outside any allocation" : "has an index outside an array, or a misaligned address");
}

cudaError_t run(const Launch &launch) {
    if (!stacks) stacks = (char *)malloc(MOST_THREADS * STACK);
    running = &launch;
    start_shared(launch.shared_bytes);
    start_counts();
    struct sigaction handler = {}, before[3];
    handler.sa_handler = on_signal;
    const int signals[] = {SIGSEGV, SIGILL, SIGTRAP};
    for (int index = 0; index < 3; index++) sigaction(signals[index], &handler, &before[index]);
    cudaError_t result = run_blocks();
    for (int index = 0; index < 3; index++) sigaction(signals[index], &before[index], nullptr);
    report_counts(launch);
    return result;
}

}  // namespace emulator

void __syncthreads() { emulator::wait_at(emulator::BARRIER); }

cudaError_t emulated_launch(const void *kernel, unsigned blocks, unsigned threads, void **arguments, size_t count,
                            size_t shared_bytes, cudaStream_t stream) {
    emulator::Launch launch = {kernel, blocks, threads, shared_bytes};
    for (size_t index = 0; index < count; index++) launch.arguments[index] = *(void **)arguments[index];
    return emulator::enqueue(launch, emulator::run, stream);
}
