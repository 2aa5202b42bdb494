/* The thread pool. Each launch in progress has a team of workers to itself, so concurrent callers never wait for
 * each other. A thread starts on its own range of tasks, and then helps with the others'. */
#include "system.h"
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
    Bed bed;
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

static Team *free_teams; /* under the lock */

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

static int change(Member *member, uint32_t from, uint32_t to) {
    return atomic_compare_exchange_strong(&member->state, &from, to);
}

static void wake(Member *member) { wake_from(&member->bed, &member->state); }

/* Returns once the state has left `state`. A long wait sleeps, and shows that with the state `sleeping`. */
static void wait_while(Member *member, uint32_t state, uint32_t sleeping) {
    for (double start = now(), waited = 0; waited < SPIN_SECONDS; waited = now() - start) {
        for (int spin = 0; spin < 32; spin++) {
            if (atomic_load(&member->state) != state) return;
            relax();
        }
        if (waited > YIELD_SECONDS) yield_core();
    }
    if (change(member, state, sleeping)) sleep_while(&member->bed, &member->state, sleeping);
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

static ThreadResult work(void *opaque) {
    Member *self = opaque;
    for (;;) {
        wait_while(self, IDLE, ASLEEP);
        if (!change(self, OFFERED, WORKING)) continue;
        if (get_float_mode() != self->team->float_mode) set_float_mode(self->team->float_mode);
        do_tasks(self->team, self->index);
        if (atomic_exchange(&self->state, IDLE) == AWAITED) wake(self);
    }
    return 0;
}

/* Where the system gives no more threads, the team stays smaller and the result is the same. */
static void grow(Team *team, int32_t size) {
    if (team->size >= size) return;
    Places places;
    find_places(&places);
    while (team->size < size) {
        Member *member = allocate_aligned(LINE_PAIR, sizeof(Member));
        if (!member) return;
        memset(member, 0, sizeof(Member));
        member->index = team->size;
        member->team = team;
        if (member->index > 0 && !(make_bed(&member->bed) && start_thread(work, member, &places, member->index))) {
            free_aligned(member);
            return;
        }
        team->members[team->size++] = member;
    }
}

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

#ifdef HAS_FORK
static void forget_teams(void) {
    free_teams = NULL; /* fork copies no threads */
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, forget_teams); }
#endif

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
