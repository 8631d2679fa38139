/* Intel's AMX: eight tile registers of up to 16 rows of 64 bytes, and instructions that multiply whole tiles.

   A product's first operand has a row for each token. The second has a row for each 4 bytes of columns, with those
   4 bytes of 16 output rows side by side: half of a line of a panel. The result has 16 sums for each token. */
#pragma once
#include <string.h>

#include "isa.h"

enum { TILE_HEIGHT = 16, TILE_BYTES = 64, LINE_BYTES = 4 * PANEL_ROWS };

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_shapes;

/* Assembly, because GCC's intrinsics don't tell it which memory they read. The tests define these in software. */
#ifndef LOAD_TILE
#define SHAPE_TILES(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes))
#define READ_SHAPES(shapes) __asm__ volatile("sttilecfg %0" : "=m"(shapes))
#define ZERO_TILE(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define LOAD_TILE(tile, source, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(source), "r"((int64_t)(stride)) : "memory")
#define STORE_TILE(tile, target, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(target), "r"((int64_t)(stride)) : "memory")
#define MULTIPLY_TILES(name, sums, inputs, weights) \
    __asm__ volatile(#name " %%tmm" #weights ", %%tmm" #inputs ", %%tmm" #sums ::)
#endif

/* Every call of a kernel starts with this, since another library may have used the thread's tiles meanwhile.
   Setting the shapes takes ten times as long as reading them. */
INLINE void require_shapes(const tile_shapes *wanted) {
    tile_shapes present;
    READ_SHAPES(present);
    if (memcmp(&present, wanted, sizeof present)) SHAPE_TILES(*wanted);
}

/* Tiles 0 to 3 hold sums, 4 and 5 hold `height` rows of `depth` bytes of inputs, and 6 and 7 hold weights. */
INLINE void shape_tiles(int height, int depth) {
    tile_shapes shapes = {.palette = 1};
    UNROLL for (int tile = 0; tile < 8; tile++) {
        shapes.rows[tile] = tile < 6 ? height : depth / 4;
        shapes.row_bytes[tile] = tile == 4 || tile == 5 ? depth : TILE_BYTES;
    }
    require_shapes(&shapes);
}
