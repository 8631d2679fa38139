/* A work-stealing pool. Unlike an OpenMP barrier it never waits for a thread that has no
   task, so losing a core to another process costs that core and no more. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

/* Long enough to span the sampling between two steps. */
#define LINGER_NANOSECONDS 2000000

/* A thread's share of the tasks: first << 32 | end. The owner takes from the front, which keeps
   its memory reads sequential, and thieves from the back. */
static struct { _Alignas(128) _Atomic uint64_t range; } shares[MAX_THREADS];
static _Alignas(128) _Atomic int64_t unfinished;
static _Alignas(128) _Atomic uint64_t generation;
static _Atomic int active_threads, in_use;
static pool_task current_task;
static const void *current_context;

static int started = 1;
static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static void relax(unsigned spins) {
    if (spins % 256 == 255) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static int64_t claim(int share, int from_front) {
    uint64_t range = atomic_load(&shares[share].range);
    for (;;) {
        uint32_t first = (uint32_t)(range >> 32), end = (uint32_t)range;
        if (first >= end) return -1;
        uint64_t rest = from_front ? range + (1ull << 32) : range - 1;
        if (atomic_compare_exchange_weak(&shares[share].range, &range, rest))
            return from_front ? first : end - 1;
    }
}

static void drain(int thread) {
    int threads = atomic_load(&active_threads);
    int64_t done = 0, index;
    if (thread >= threads) return;
    /* The job is read only after a claim, which holds it in place until we report. */
    for (int i = 0; i < threads; i++)
        for (; (index = claim((thread + i) % threads, i == 0)) >= 0; done++)
            current_task(current_context, index, thread);
    if (done) atomic_fetch_sub(&unfinished, done);
}

static int is_needed(int thread) {
    return atomic_load(&in_use) && thread < atomic_load(&active_threads);
}

static void *work(void *argument) {
    int thread = (int)(intptr_t)argument;
    uint64_t seen = 0;
    int64_t idle_since = 0;
    for (unsigned spins = 0;; spins++) {
        uint64_t latest = atomic_load(&generation);
        if (latest != seen && is_needed(thread)) {
            seen = latest;
            drain(thread);
            idle_since = spins = 0;
        } else if (is_needed(thread)) {
            relax(spins);
        } else if (!idle_since) {
            idle_since = now();
        } else if (now() - idle_since < LINGER_NANOSECONDS) {
            relax(spins);
        } else {
            pthread_mutex_lock(&sleep_lock);
            while (!is_needed(thread)) pthread_cond_wait(&wake, &sleep_lock);
            pthread_mutex_unlock(&sleep_lock);
            idle_since = 0;
        }
    }
    return NULL;
}

static void forget_workers(void) {
    started = 1;
    owner = sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

static void start_workers(int threads) {
    /* Workers inherit this mask, which leaves Ctrl-C to the interpreter's threads. */
    sigset_t blocked, before;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    for (pthread_t id; started < threads && !pthread_create(&id, NULL, work, (void *)(intptr_t)started); started++)
        pthread_detach(id);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int pool_acquire(int threads) {
    pthread_mutex_lock(&owner);
    threads = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
    if (started < threads) start_workers(threads);
    if (threads > started) threads = started;
    pthread_mutex_lock(&sleep_lock);
    atomic_store(&active_threads, threads);
    atomic_store(&in_use, 1);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&sleep_lock);
    return threads;
}

void pool_release(void) {
    atomic_store(&in_use, 0);
    pthread_mutex_unlock(&owner);
}

int pool_threads(void) { return atomic_load(&active_threads); }

void pool_run(pool_task task, const void *context, int64_t count) {
    int threads = atomic_load(&active_threads);
    if (threads == 1 || count <= 1) {
        for (int64_t index = 0; index < count; index++) task(context, index, 0);
        return;
    }
    current_task = task;
    current_context = context;
    atomic_store(&unfinished, count);
    for (int i = 0; i < threads; i++)
        atomic_store(&shares[i].range, (uint64_t)(count * i / threads) << 32 | (uint64_t)(count * (i + 1) / threads));
    atomic_fetch_add(&generation, 1);
    drain(0);
    for (unsigned spins = 0; atomic_load(&unfinished); spins++) relax(spins);
}
