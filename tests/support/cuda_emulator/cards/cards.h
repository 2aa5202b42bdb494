/* The emulated cards, which all modules of a process share. Work is done as soon as it is queued, unless it is captured. */
#pragma once
#include <pthread.h>

#include "../core/emulator.h"

namespace emulator {

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static thread_local cudaError_t last_error;
static thread_local long context; /* 0 for none, or 1 more than its GPU's number */

struct Lock {
    Lock() { pthread_mutex_lock(&mutex); }
    ~Lock() { pthread_mutex_unlock(&mutex); }
};

/* Since the process began. cuda_cases.py has the same fields. */
static struct {
    long allocations, waits, launches, replays, uploads, uploaded_bytes, downloads, downloaded_bytes, large_copies;
} tally;
static size_t large_bytes; /* from which a copy between the host and a card is large */
static int cards_used;     /* a bit for each that has run a kernel */

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static int current() { return context ? context - 1 : setting("EMULATED_DEVICE", 0); }
static int capability() { return setting("EMULATED_CAPABILITY", 90); }
static int card_count() { return setting("EMULATED_GPUS", 2); }
static cudaError_t status(long code) { return code ? last_error = (cudaError_t)code : cudaSuccess; }

/* A launch if it has `run`, a copy if it has `from`, and otherwise a fill. */
struct Work {
    cudaError_t (*run)(const Launch &);
    Launch launch;
    void *to;
    const void *from;
    size_t bytes;
    int value;
};

/* memory.cpp */
static cudaError_t perform(const Work &work);
static size_t most_shared_bytes();

/* streams.cpp */
static cudaError_t submit(const Work &work, cudaStream_t stream, bool can_be_captured);
static cudaError_t outside_captures();

}  // namespace emulator
