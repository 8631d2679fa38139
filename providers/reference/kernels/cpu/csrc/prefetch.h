/* Asks for weights before they are read. The best order for that depends on the processor. */
#pragma once
#include "isa.h"

enum { FETCH_BYTES = 256, FETCH_LINES = FETCH_BYTES / 64, PAGE_BYTES = 4096 };

/* A processor's own prefetcher follows one stream in each page, so a core that asks for lines in order has few of them
   on their way at once. Asking in eight pages by turns made a Sapphire Rapids core read half as fast again,
   and a Zen 3 core up to a third faster.
   A page's first eighth is asked for while the reader is eight pages before it, and its last while one page before. */
INLINE void fetch_across_pages(const uint8_t *reading, int into_l1) {
    enum { PAGES = 8, PART = PAGE_BYTES / PAGES, APART = PAGE_BYTES - PART };
    uintptr_t at = (uintptr_t)reading, page = at & -(uintptr_t)PAGE_BYTES;
    uintptr_t first = page + PAGE_BYTES + APART + at % PAGE_BYTES / PAGES;
    first += (at & FETCH_BYTES) * (FETCH_LINES * APART / FETCH_BYTES);
    UNROLL for (int line = 0; line < FETCH_LINES; line++) {
        if (into_l1) __builtin_prefetch((const void *)(first + line * APART));
        else __builtin_prefetch((const void *)(first + line * APART), 0, 2);
    }
}

/* Zen 4 decodes a tenth faster when it is asked in order, into L2. Any nearer starves a large matrix, and any further
   slows a small one, whose first lines nobody has asked for. */
INLINE void fetch_in_order(const uint8_t *reading) {
    enum { AHEAD = 6144 };
    UNROLL for (int line = 0; line < FETCH_LINES; line++) __builtin_prefetch(reading + AHEAD + 64 * line, 0, 2);
}

/* Call it once for each FETCH_BYTES that are read in order. Every line is then asked for once.
   `is_streaming` marks work that is bound by reading, which other makers' processors fetch straight into L1.
   AMD's before Zen 4 all get what suits Zen 3: across pages for such work, and in order for the rest. */
INLINE void fetch_ahead(const uint8_t *reading, int is_streaming) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd")) {
        if (is_streaming && !__builtin_cpu_supports("avx512f")) fetch_across_pages(reading, 0);
        else fetch_in_order(reading);
        return;
    }
#endif
    fetch_across_pages(reading, is_streaming);
}

/* For work that reads a range at another pace: does that for what lies before `end`, and returns where it got to. */
INLINE const uint8_t *fetch_ahead_until(const uint8_t *reading, const uint8_t *end, int is_streaming) {
    NO_UNROLL for (; reading < end; reading += FETCH_BYTES) fetch_ahead(reading, is_streaming);
    return reading;
}
