/* Reads the formats with two levels of scales, which schemes.py describes. Needs vector.h.

   A panel is a series of superblocks of CHUNK columns. Each holds, with the panel's rows innermost:
     the scales, and then any offsets, in fp16
     the bit planes of the factors: those on the scale, and then any on the offset
     the bit planes of the codes
   A plane is a series of 32-bit words, as bit_planes.py packs them. A "run" is four values, a byte each. */

enum { VECTORS_OF_ROWS = PANEL_ROWS / LANES, WORD_BYTES = 4 * PANEL_ROWS, CHUNK_RUNS = CHUNK / 4 };

#define EACH_SUPERBLOCK_FORMAT(X) X(FORMAT_Q2_K) X(FORMAT_Q3_K) X(FORMAT_Q4_K) X(FORMAT_Q5_K) X(FORMAT_Q6_K) X(FORMAT_IQ4_XS)

/* IQ4_XS's sixteen values plus 128, a byte each. */
#define IQ4_FIRST_HALF 0x766A5D4F3F2D1801
#define IQ4_SECOND_HALF 0xF1D9C5B5A6998D81

/* What is taken off each stored code. */
INLINE int code_zero(int format) {
    if (format == FORMAT_IQ4_XS) return 128;
    return superblock_of(format).has_offsets ? 0 : 1 << (superblock_of(format).bits - 1);
}

/* Run number 8 * `eight` + `run` of some planes that hold `count` values. Shifts depend on `run` alone. */
INLINE ivec read_run(const uint8_t *planes, int bits, int count, int eight, int run) {
    int low = bits == 8 ? 8 : bits >= 4 ? 4 : 2, high = bits - low;
    uvec word = LOAD(uvec, planes + (eight * low + run * low / 8) * WORD_BYTES);
    uvec values = word >> (run * low % 8) & ((1u << low) - 1) * 0x01010101;
    if (!high) return (ivec)values;
    word = LOAD(uvec, planes + (count * low / 32 + eight * high + run * high / 8) * WORD_BYTES);
    int shift = run * high % 8 - low;
    return (ivec)(values | ((shift < 0 ? word << -shift : word >> shift) & (((1u << high) - 1) << low) * 0x01010101));
}

INLINE ivec byte_of(ivec run, int index) { return (ivec)((uvec)run >> 8 * index & 255); }

/* These read vector `v` of a superblock's rows. */
INLINE ivec factor_run(int format, const uint8_t *block, int v, int run) {
    superblock layout = superblock_of(format);
    const uint8_t *planes = block + superblock_scale_bytes(layout) + v * sizeof(ivec);
    return read_run(planes, layout.factor_bits, superblock_factors(layout), 0, run);
}

INLINE ivec scale_factor(int format, const uint8_t *block, int v, int group) {
    superblock layout = superblock_of(format);
    int zero = layout.has_offsets ? 0 : 1 << (layout.factor_bits - 1);
    return byte_of(factor_run(format, block, v, group / 4), group % 4) - zero;
}

INLINE ivec offset_factor_run(int format, const uint8_t *block, int v, int run) {
    return factor_run(format, block, v, CHUNK / superblock_of(format).group / 4 + run);
}

INLINE ivec code_run(int format, const uint8_t *block, int v, int eight, int run) {
    superblock layout = superblock_of(format);
    const uint8_t *planes = block + superblock_bytes(layout) - CHUNK * layout.bits / 8 * PANEL_ROWS;
    return read_run(planes + v * sizeof(ivec), layout.bits, CHUNK, eight, run);
}
