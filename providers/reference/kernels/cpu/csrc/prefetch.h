/* Asks for weights before they are read.

   A processor's own prefetcher follows one stream in each page, so a core that asks for lines in order has few of them
   on their way at once. Asking in eight pages by turns made a Sapphire Rapids core read half as fast again. */
#pragma once
#include "isa.h"

enum { FETCH_BYTES = 256 };

/* Call it once for each FETCH_BYTES that are read in order. Every line is then asked for once: a page's first eighth
   while the reader is eight pages before it, and its last eighth while the reader is one page before. */
INLINE void fetch_ahead(const uint8_t *reading, int into_l1) {
    enum { PAGE = 4096, PAGES = 8, PART = PAGE / PAGES, APART = PAGE - PART, LINES = FETCH_BYTES / 64 };
    uintptr_t at = (uintptr_t)reading, page = at & -(uintptr_t)PAGE;
    uintptr_t first = page + PAGE + APART + at % PAGE / PAGES + (at & FETCH_BYTES) * (LINES * APART / FETCH_BYTES);
    UNROLL for (int line = 0; line < LINES; line++) {
        if (into_l1) __builtin_prefetch((const void *)(first + line * APART));
        else __builtin_prefetch((const void *)(first + line * APART), 0, 2);
    }
}

/* For work that reads a range at another pace: does that for what lies before `end`, and returns where it got to. */
INLINE const uint8_t *fetch_ahead_until(const uint8_t *reading, const uint8_t *end, int into_l1) {
    NO_UNROLL for (; reading < end; reading += FETCH_BYTES) fetch_ahead(reading, into_l1);
    return reading;
}
