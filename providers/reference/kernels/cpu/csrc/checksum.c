#include <stdatomic.h>
#include <string.h>

#include "isa.h"
#include "pool.h"

enum { PIECE_BYTES = 1 << 20, LANES = 8 };

typedef struct {
    const uint8_t *data;
    uint64_t size;
    _Atomic uint64_t *total;
} checksum_job;

/* One-to-one in both arguments, so a change to any single word changes the result. */
INLINE uint64_t mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9E3779B97F4A7C15ull;
    return state << 29 | state >> 35;
}

static void sum_piece(const void *context, int64_t piece, int thread) {
    const checksum_job *work = context;
    const uint8_t *at = work->data + piece * PIECE_BYTES;
    const uint8_t *end = at + MIN(PIECE_BYTES, work->size - piece * PIECE_BYTES);
    uint64_t lanes[LANES] = {0}, word, result = piece + 1;
    for (; end - at >= LANES * 8; at += LANES * 8) {
        __builtin_prefetch(at + PREFETCH_BYTES);
        UNROLL for (int lane = 0; lane < LANES; lane++) {
            memcpy(&word, at + lane * 8, 8);
            lanes[lane] = mix(lanes[lane], word);
        }
    }
    for (int lane = 0; lane < LANES; lane++) result = mix(result, lanes[lane]);
    for (; at < end; at++) result = mix(result, *at);
    atomic_fetch_add(work->total, result);
}

uint64_t lw_checksum(int threads, const void *data, uint64_t size) {
    _Atomic uint64_t total = size;
    pool_acquire(threads);
    pool_run(sum_piece, &(checksum_job){data, size, &total}, CEIL_DIV(size, PIECE_BYTES));
    pool_release();
    return total;
}
