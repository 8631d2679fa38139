#pragma once
#include <stdint.h>

enum { MAX_THREADS = 256 };

typedef void (*pool_task)(const void *context, int64_t index, int thread);

/* Between these two calls the caller owns the pool, and its workers wait awake. */
int pool_acquire(int threads); /* returns the number of threads that it could start */
void pool_release(void);
int pool_threads(void); /* as pool_acquire returned */

/* Runs task(context, 0 .. count - 1) on every thread, the caller's included, and waits. */
void pool_run(pool_task task, const void *context, int64_t count);
