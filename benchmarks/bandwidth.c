/* `bandwidth THREADS` prints the most bytes a second that so many threads can read from memory.
   No one access pattern is best on every processor, so it tries several and keeps the fastest. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "../providers/reference/kernels/cpu/csrc/prefetch.h"

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LINE_BYTES 64
#define HUGE_PAGE ((size_t)2 << 20)
#define TOTAL_BYTES ((size_t)2 << 30)
#define REPEATS 4
#define AS_KERNELS 1 /* in place of a distance: prefetch as our own kernels do */

typedef uint64_t vector __attribute__((vector_size(VECTOR_BYTES), may_alias));

typedef struct {
    pthread_t thread;
    const char *data;
    size_t bytes;
    size_t streams; /* places read side by side */
    size_t ahead;   /* the distance of software prefetch, 0 for none, or AS_KERNELS */
    uint64_t sum;   /* keeps the loads from being optimized away */
} share;

static void *read_share(void *argument) {
    share *work = argument;
    /* Streams a power of two apart would compete for the same cache sets. */
    const size_t length = (work->bytes / work->streams / 4096 - 1) * 4096 + 5 * LINE_BYTES;
    const size_t end = length * work->streams, ahead = work->ahead;
    vector sum = {0};
    for (size_t at = 0; at < length; at += LINE_BYTES)
        for (size_t place = at; place < end; place += length) {
            const char *line = work->data + place;
            if (ahead > AS_KERNELS) __builtin_prefetch(line + ahead);
            else if (ahead && at % FETCH_BYTES == 0) fetch_ahead((const uint8_t *)line, 1);
            for (int part = 0; part < LINE_BYTES; part += VECTOR_BYTES) sum ^= *(const vector *)(line + part);
        }
    for (int lane = 0; lane < VECTOR_BYTES / 8; lane++) work->sum ^= sum[lane];
    work->bytes = end;
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double read_rate(const char *data, int threads, size_t streams, size_t ahead) {
    const size_t each = TOTAL_BYTES / threads / 4096 * 4096;
    share shares[threads];
    size_t bytes = 0;
    const double started = now();
    for (int at = 0; at < threads; at++) {
        shares[at] = (share){.data = data + at * each, .bytes = each, .streams = streams, .ahead = ahead};
        if (pthread_create(&shares[at].thread, NULL, read_share, &shares[at])) exit(1);
    }
    for (int at = 0; at < threads; at++) {
        pthread_join(shares[at].thread, NULL);
        bytes += shares[at].bytes;
    }
    return bytes / (now() - started);
}

int main(int count, char **arguments) {
    const int threads = count == 2 ? atoi(arguments[1]) : 0;
    char *data = aligned_alloc(HUGE_PAGE, TOTAL_BYTES + HUGE_PAGE);
    if (threads < 1 || !data) return 1;
#ifdef MADV_HUGEPAGE
    madvise(data, TOTAL_BYTES, MADV_HUGEPAGE);
#endif
    memset(data, 1, TOTAL_BYTES);

    const size_t distances[] = {0, AS_KERNELS, 1024, 4096};
    double best = 0;
    for (int repeat = 0; repeat < REPEATS; repeat++)
        for (size_t streams = 1; streams <= 8; streams *= 2)
            for (size_t at = 0; at < sizeof distances / sizeof *distances; at++) {
                const double rate = read_rate(data, threads, streams, distances[at]);
                if (rate > best) best = rate;
            }
    printf("%.0f\n", best);
    return 0;
}
