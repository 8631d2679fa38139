/* Reads FP8 and bf16 weights as bf16, with AVX-512. Every FP8 code is exactly a bf16, found by table look-up.
   matrix.h has the layouts, except that the rows of an FP8 panel are stored in the order that the byte interleave
   below undoes. */

/* The bf16 of each 7-bit magnitude, by format: low bytes, then high bytes. matmul_bf16.c fills it. */
extern uint8_t fp8_as_bf16[2][2][128];

typedef struct { __m512i part[2]; } row_pairs; /* rows 0-15 and 16-31, two columns of each */
typedef struct { __m512i part[4]; } table;

INLINE table load_table(int format) {
    table loaded = {{{0}}};
    if (format != FORMAT_BF16) UNROLL for (int i = 0; i < 4; i++)
        loaded.part[i] = _mm512_load_si512((const uint8_t *)fp8_as_bf16[format] + 64 * i);
    return loaded;
}

/* Column pair `pair` (0 or 1) of the four columns at `source`. */
INLINE row_pairs decode(int format, const table *values, const uint8_t *source, int pair) {
    if (format == FORMAT_BF16)
        return (row_pairs){{_mm512_loadu_si512(source + 128 * pair), _mm512_loadu_si512(source + 128 * pair + 64)}};
    __m512i codes = _mm512_loadu_si512(source + 64 * pair);
    __m512i low = _mm512_permutex2var_epi8(values->part[0], codes, values->part[1]);
    __m512i high = _mm512_permutex2var_epi8(values->part[2], codes, values->part[3]);
    high = _mm512_ternarylogic_epi32(high, codes, _mm512_set1_epi8((char)0x80), 0xF8); /* high | codes & sign */
    return (row_pairs){{_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)}};
}

INLINE __m512 load_scales(int format, const uint8_t *scales, int at) {
    return format == FORMAT_BF16 ? _mm512_set1_ps(1) : _mm512_loadu_ps(scales + at * 4);
}

static void prepare_bf16(const float *source, int format, int span, void *record) {
    for (int i = 0; i < CHUNK; i += 32) {
        __m512 low = _mm512_loadu_ps(source + i), high = _mm512_loadu_ps(source + i + 16);
        _mm512_storeu_si512((uint16_t *)record + i, (__m512i)_mm512_cvtne2ps_pbh(high, low));
    }
}
