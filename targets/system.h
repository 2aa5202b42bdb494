/* All that the thread pool asks of the operating system.
 *
 * macOS takes plain POSIX, and so does Linux with VOXC_PORTABLE, which is how that code is tested. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32 /* ---------------------------------------------------------------------------------------- Windows */
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

#define STACK_BYTES (8 << 20) /* as on Linux; it is only reserved */

static SRWLOCK the_lock = SRWLOCK_INIT;
static void lock(void) { AcquireSRWLockExclusive(&the_lock); }
static void unlock(void) { ReleaseSRWLockExclusive(&the_lock); }
static void yield_core(void) { SwitchToThread(); }
static void *allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
static void free_aligned(void *memory) { _aligned_free(memory); }

static double now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

typedef char Bed; /* the word's address is enough */
static int make_bed(Bed *bed) { return 1; }
static void wake_from(Bed *bed, _Atomic uint32_t *word) { WakeByAddressSingle((void *)word); }

static void sleep_while(Bed *bed, _Atomic uint32_t *word, uint32_t value) {
    while (atomic_load(word) == value) WaitOnAddress((void *)word, &value, sizeof value, INFINITE);
}

/* Processors come in groups of at most 64, and before Windows 11 a thread stays in the group where it starts. */
typedef struct {
    WORD groups, own; /* no groups if threads are to stay where they are */
} Places;

/* A process that was confined to some processors stays on them. voxc_runtime has the same rule. */
static void find_places(Places *places) {
    DWORD_PTR own, whole;
    GROUP_AFFINITY caller;
    WORD groups = GetActiveProcessorGroupCount();
    int spreads = groups > 1 && GetProcessAffinityMask(GetCurrentProcess(), &own, &whole) && (!own || own == whole) &&
                  GetThreadGroupAffinity(GetCurrentThread(), &caller);
    *places = spreads ? (Places){groups, caller.Group} : (Places){0, 0};
}

/* Deals threads to the groups in turn, from the caller's, and passes over a group that is full. */
static void place(HANDLE thread, const Places *places, int32_t index) {
    index %= (int32_t)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    for (int turn = 0; turn < 64 * places->groups; turn++) {
        WORD group = (WORD)((places->own + turn) % places->groups);
        int size = (int)GetActiveProcessorCount(group);
        if (turn / places->groups < size && index-- == 0) {
            SetThreadGroupAffinity(thread, &(GROUP_AFFINITY){~(KAFFINITY)0 >> (64 - size), group}, NULL);
            return;
        }
    }
}

typedef DWORD ThreadResult;

static int start_thread(ThreadResult (*work)(void *), void *argument, const Places *places, int32_t index) {
    HANDLE thread = CreateThread(NULL, STACK_BYTES, work, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (!thread) return 0;
    if (places->groups) place(thread, places, index);
    CloseHandle(thread);
    return 1;
}

#else /* ------------------------------------------------------------------------------------------------ POSIX */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#define HAS_FORK

static pthread_mutex_t the_lock = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&the_lock); }
static void unlock(void) { pthread_mutex_unlock(&the_lock); }
static void yield_core(void) { sched_yield(); }
static void *allocate_aligned(size_t alignment, size_t bytes) { return aligned_alloc(alignment, bytes); }
static void free_aligned(void *memory) { free(memory); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

#if defined(__linux__) && !defined(VOXC_PORTABLE) /* ---------------------------------------------------- Linux */
#include <dlfcn.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef char Bed; /* the word's address is enough */
static int make_bed(Bed *bed) { return 1; }
static void wake_from(Bed *bed, _Atomic uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0); }

static void sleep_while(Bed *bed, _Atomic uint32_t *word, uint32_t value) {
    while (atomic_load(word) == value) syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

/* If the OpenMP runtime at `path` has pinned the caller to its first place, widens `allowed` to all its places. */
static void add_places(const char *path, const cpu_set_t *own, cpu_set_t *allowed) {
    void *openmp = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!openmp) return;
    int (*places)(void) = dlsym(openmp, "omp_get_num_places"), (*processors)(void) = dlsym(openmp, "omp_get_num_procs");
    int (*size)(int) = dlsym(openmp, "omp_get_place_num_procs");
    void (*members)(int, int *) = dlsym(openmp, "omp_get_place_proc_ids");
    cpu_set_t all;
    CPU_ZERO(&all);
    int numbers[CPU_SETSIZE], is_pinned = 0, count = places && processors && size && members ? places() : 0;
    for (int place = 0; place < count && size(place) <= CPU_SETSIZE; place++) {
        members(place, numbers);
        for (int index = size(place); index--;) CPU_SET(numbers[index], &all);
        if (place == 0) is_pinned = CPU_EQUAL(&all, own);
    }
    if (is_pinned && sched_setaffinity(0, sizeof all, &all) == 0) {
        sched_getaffinity(0, sizeof all, &all); /* less what a cpuset forbids */
        sched_setaffinity(0, sizeof *own, own);
        /* GOMP_CPU_AFFINITY may list more processors than taskset gave the process. */
        if (CPU_COUNT(&all) <= processors() && CPU_COUNT(&all) > CPU_COUNT(allowed)) *allowed = all;
    }
    dlclose(openmp);
}

/* A worker would inherit the one place to which OpenMP has pinned the caller. voxc_runtime has the same rule. */
static int allowed_processors(cpu_set_t *allowed) {
    if (!getenv("OMP_PROC_BIND") && !getenv("OMP_PLACES") && !getenv("GOMP_CPU_AFFINITY") && !getenv("KMP_AFFINITY"))
        return 0;
    cpu_set_t own;
    FILE *maps = sched_getaffinity(0, sizeof own, &own) == 0 ? fopen("/proc/self/maps", "re") : NULL;
    if (!maps) return 0;
    *allowed = own;
    for (char line[4352], *path; fgets(line, sizeof line, maps);) {
        line[strcspn(line, "\n")] = 0;
        if (!(path = strchr(line, '/')) || !strstr(line, " r-xp ")) continue;
        const char *name = strrchr(path, '/');
        if (strstr(name, "/libgomp") || strstr(name, "/libiomp") || strstr(name, "/libomp")) add_places(path, &own, allowed);
    }
    fclose(maps);
    return 1;
}

typedef struct {
    int differ; /* from the caller's */
    cpu_set_t allowed;
} Places;

static void find_places(Places *places) { places->differ = allowed_processors(&places->allowed); }

static void place(pthread_t thread, const Places *places) {
    if (places->differ) pthread_setaffinity_np(thread, sizeof places->allowed, &places->allowed);
    pthread_setname_np(thread, "voxc");
}

#else /* ------------------------------------------------------------------------------- macOS, and any other */

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Bed;

static int make_bed(Bed *bed) { return !pthread_mutex_init(&bed->mutex, NULL) && !pthread_cond_init(&bed->changed, NULL); }

/* The word has changed already. With the mutex, the sleeper has either yet to read it, or is waiting. */
static void wake_from(Bed *bed, _Atomic uint32_t *word) {
    pthread_mutex_lock(&bed->mutex);
    pthread_cond_broadcast(&bed->changed);
    pthread_mutex_unlock(&bed->mutex);
}

static void sleep_while(Bed *bed, _Atomic uint32_t *word, uint32_t value) {
    pthread_mutex_lock(&bed->mutex);
    while (atomic_load(word) == value) pthread_cond_wait(&bed->changed, &bed->mutex);
    pthread_mutex_unlock(&bed->mutex);
}

typedef char Places; /* the system chooses */
static void find_places(Places *places) {}
static void place(pthread_t thread, const Places *places) {}
#endif /* --------------------------------------------------------------------------------------- POSIX again */

typedef void *ThreadResult;

static int start_thread(ThreadResult (*work)(void *), void *argument, const Places *places, int32_t index) {
    /* Signals such as Ctrl-C belong to the program's own threads. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGPROF);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    int started = pthread_create(&thread, NULL, work, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started) {
        place(thread, places);
        pthread_detach(thread);
    }
    return started;
}
#endif
