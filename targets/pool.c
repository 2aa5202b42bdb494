/* The thread pool. Each launch in progress has a team of workers to itself, so concurrent callers never wait for
 * each other. A thread starts on its own range of tasks, and then helps with the others'. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "voxc.h"

#define MAX_THREADS 1024
#define LINE_PAIR 128       /* processors fetch cache lines in pairs */
#define SPIN_SECONDS 200e-6 /* bridges the gap between two kernels, where a wake-up would cost 50 us */
#define YIELD_SECONDS 20e-6 /* past this, the awaited thread may be in need of this core */

/* The caller withdraws an offer that is still open when the tasks run out, so it never waits for a wake-up. */
enum State { IDLE, ASLEEP, OFFERED, WORKING, AWAITED /* working, with the caller asleep */ };

typedef struct {
    _Alignas(LINE_PAIR) _Atomic int64_t next;
    int64_t end;
    _Alignas(LINE_PAIR) _Atomic uint32_t state;
    int32_t index;
    struct Team *team;
} Member;

typedef struct Team {
    VoxcTask task;
    void *closure;
    uint64_t float_mode;
    int32_t threads; /* that take part in this launch */
    _Atomic int32_t status;
    int32_t size;
    struct Team *next_free;
    Member *members[MAX_THREADS]; /* the first is the caller */
} Team;

static pthread_mutex_t free_teams_lock = PTHREAD_MUTEX_INITIALIZER;
static Team *free_teams;

/* Workers round and flush subnormals as the caller does, or a result would depend on who did the task. */
#if defined(__x86_64__)
static void relax(void) { __builtin_ia32_pause(); }
static uint64_t get_float_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3fu; /* less the exception flags */ }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((uint32_t)mode); }
#elif defined(__aarch64__)
static void relax(void) { __asm__ volatile("isb"); }
static uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "the thread pool is written for x86-64 and AArch64"
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int change(Member *member, uint32_t from, uint32_t to) {
    return atomic_compare_exchange_strong(&member->state, &from, to);
}

static void wake(Member *member) { syscall(SYS_futex, &member->state, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0); }

/* Returns once the state has left `state`. A long wait sleeps, and shows that with the state `sleeping`. */
static void wait_while(Member *member, uint32_t state, uint32_t sleeping) {
    for (double start = now(), waited = 0; waited < SPIN_SECONDS; waited = now() - start) {
        for (int spin = 0; spin < 32; spin++) {
            if (atomic_load(&member->state) != state) return;
            relax();
        }
        if (waited > YIELD_SECONDS) sched_yield();
    }
    if (!change(member, state, sleeping)) return;
    while (atomic_load(&member->state) == sleeping)
        syscall(SYS_futex, &member->state, FUTEX_WAIT_PRIVATE, sleeping, NULL, NULL, 0);
}

static void do_tasks(Team *team, int32_t thread) {
    for (int32_t distance = 0; distance < team->threads; distance++) {
        Member *owner = team->members[(thread + distance) % team->threads];
        while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
            int64_t task = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed);
            int32_t status = task < owner->end ? team->task(team->closure, task, thread) : 0;
            if (status) atomic_store(&team->status, status);
        }
    }
}

static void *work(void *opaque) {
    Member *self = opaque;
    for (;;) {
        wait_while(self, IDLE, ASLEEP);
        if (!change(self, OFFERED, WORKING)) continue;
        if (get_float_mode() != self->team->float_mode) set_float_mode(self->team->float_mode);
        do_tasks(self->team, self->index);
        if (atomic_exchange(&self->state, IDLE) == AWAITED) wake(self);
    }
    return NULL;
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

static int start_worker(Member *member, const cpu_set_t *processors) {
    /* Signals such as Ctrl-C belong to the program's own threads. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGPROF);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    int started = pthread_create(&thread, NULL, work, member) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started) {
        if (processors) pthread_setaffinity_np(thread, sizeof *processors, processors);
        pthread_setname_np(thread, "voxc");
        pthread_detach(thread);
    }
    return started;
}

/* Where the system gives no more threads, the team stays smaller and the result is the same. */
static void grow(Team *team, int32_t size) {
    cpu_set_t allowed;
    const cpu_set_t *processors = team->size < size && allowed_processors(&allowed) ? &allowed : NULL;
    while (team->size < size) {
        Member *member = aligned_alloc(LINE_PAIR, sizeof(Member));
        if (!member) return;
        memset(member, 0, sizeof(Member));
        member->index = team->size;
        member->team = team;
        if (member->index > 0 && !start_worker(member, processors)) {
            free(member);
            return;
        }
        team->members[team->size++] = member;
    }
}

static void lock(void) { pthread_mutex_lock(&free_teams_lock); }
static void unlock(void) { pthread_mutex_unlock(&free_teams_lock); }

static Team *take_team(void) {
    lock();
    Team *team = free_teams;
    if (team) free_teams = team->next_free;
    unlock();
    return team ? team : calloc(1, sizeof(Team));
}

static void return_team(Team *team) {
    lock();
    team->next_free = free_teams;
    free_teams = team;
    unlock();
}

static void forget_teams(void) {
    free_teams = NULL; /* fork copies no threads */
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, forget_teams); }

static int32_t launch_alone(VoxcTask task, void *closure, int64_t tasks) {
    int32_t status = 0;
    for (int64_t index = 0; index < tasks && !status; index++) status = task(closure, index, 0);
    return status;
}

static void share_out(Team *team, int32_t threads, VoxcTask task, void *closure, int64_t tasks) {
    team->task = task;
    team->closure = closure;
    team->float_mode = get_float_mode();
    team->threads = threads;
    atomic_store_explicit(&team->status, 0, memory_order_relaxed);
    for (int32_t thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&team->members[thread]->next, tasks * thread / threads, memory_order_relaxed);
        team->members[thread]->end = tasks * (thread + 1) / threads;
    }
}

static int32_t launch_on(Team *team, int32_t threads, VoxcTask task, void *closure, int64_t tasks) {
    share_out(team, threads, task, closure, tasks);
    for (int32_t thread = 1; thread < threads; thread++)
        if (atomic_exchange(&team->members[thread]->state, OFFERED) == ASLEEP) wake(team->members[thread]);
    do_tasks(team, 0);
    for (int32_t thread = 1; thread < threads; thread++)
        if (!change(team->members[thread], OFFERED, IDLE)) wait_while(team->members[thread], WORKING, AWAITED);
    return atomic_load(&team->status);
}

int32_t voxc_pool_launch(void *pool, int32_t threads, VoxcTask task, void *closure, int64_t tasks) {
    (void)pool;
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    if (threads > tasks) threads = (int32_t)tasks;
    Team *team = threads > 1 ? take_team() : NULL;
    if (!team) return launch_alone(task, closure, tasks);
    grow(team, threads);
    if (threads > team->size) threads = team->size;
    int32_t status = threads > 1 ? launch_on(team, threads, task, closure, tasks) : launch_alone(task, closure, tasks);
    return_team(team);
    return status;
}

/* GOMP_parallel and omp_get_thread_num, of an OpenMP runtime that the process already has. */
typedef struct {
    void (*parallel)(void (*function)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void);
} OpenMP;

typedef struct {
    const OpenMP *openmp;
    Team team;
} Borrowed;

static void work_borrowed(void *opaque) {
    Borrowed *borrowed = opaque;
    uint64_t own_mode = get_float_mode();
    if (own_mode != borrowed->team.float_mode) set_float_mode(borrowed->team.float_mode);
    do_tasks(&borrowed->team, borrowed->openmp->thread_number());
    if (own_mode != borrowed->team.float_mode) set_float_mode(own_mode);
}

/* Runs on the threads of the `OpenMP` at `pool`, which would otherwise spin on the cores that ours need. It asks for
 * all `threads` even for a few tasks, since libgomp ends those that a team leaves out. Fewer may come. */
int32_t voxc_pool_launch_openmp(void *pool, int32_t threads, VoxcTask task, void *closure, int64_t tasks) {
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    if (threads < 2) return launch_alone(task, closure, tasks);
    Member members[threads];
    Borrowed borrowed;
    borrowed.openmp = pool;
    for (int32_t thread = 0; thread < threads; thread++) borrowed.team.members[thread] = &members[thread];
    share_out(&borrowed.team, threads, task, closure, tasks);
    borrowed.openmp->parallel(work_borrowed, &borrowed, (unsigned)threads, 0);
    return atomic_load(&borrowed.team.status);
}

void voxc_pool_profile(void *profiler, int64_t kernel) { ((double *)profiler)[kernel] = now(); }
