/* The x86 instructions that the integer products are made of, at either vector width, with or without VNNI.

   The including file defines LANES, and X86(name), which names an intrinsic at its width.
   With VNNI it also defines VNNI_PREFIX, which picks those instructions' encoding. */
#include "vector.h"

/* As the intrinsics want them. */
typedef long long integers __attribute__((vector_size(LANES * 4)));
typedef long long half_integers __attribute__((vector_size(LANES * 2)));

/* The innermost instructions are assembly. With intrinsics, GCC reorders them and runs out of registers.
   The tests define these for instructions that they do in software. */
#ifndef ADD_PRODUCTS
#define ADD_PRODUCTS(multiply, add, sums, weights, inputs) ({ \
    ivec products_; \
    __asm__ volatile(#multiply " %3, %2, %1; " #add " %1, %0, %0" : "+v"(sums), "=&v"(products_) : "v"(weights), "v"(inputs)); })
#define ADD_DOT_PRODUCTS(name, sums, weights, inputs) \
    __asm__ volatile(VNNI_PREFIX #name " %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs))
#endif

/* Multiplies unsigned bytes by signed ones, and adds neighbours into 16 bits. */
INLINE ivec multiply_bytes(ivec unsigned_bytes, ivec signed_bytes) {
    return (ivec)X86(maddubs_epi16)((integers)unsigned_bytes, (integers)signed_bytes);
}

/* Multiplies 16-bit numbers, and adds neighbours into 32 bits. */
INLINE ivec multiply_words(ivec a, ivec b) { return (ivec)X86(madd_epi16)((integers)a, (integers)b); }

/* Looks each byte up in a table of 16 bytes, which is given in halves. */
INLINE ivec look_up(uint64_t low, uint64_t high, ivec indices) {
    integers table;
    UNROLL for (int i = 0; i < LANES / 2; i++) table[i] = (long long)(i % 2 ? high : low);
    return (ivec)X86(shuffle_epi8)(table, (integers)indices);
}

#ifdef VNNI_PREFIX
enum { SUMS_ARE_SPLIT = 0 };

INLINE void accumulate(int four_bit, ivec *sums, ivec weights, ivec inputs) {
    if (four_bit) ADD_DOT_PRODUCTS(vpdpbusd, *sums, weights, inputs);
    else ADD_DOT_PRODUCTS(vpdpwssd, *sums, weights, inputs);
}
#else
enum { SUMS_ARE_SPLIT = 1 };

/* 4-bit products are summed in the two halves of a lane. Such a sum may wrap on the way, but it ends in
   range: it has at most 32 products of an int4 (or 16 of a doubled e2m1) and an input within 127. */
INLINE void accumulate(int four_bit, ivec *sums, ivec weights, ivec inputs) {
    if (four_bit) ADD_PRODUCTS(vpmaddubsw, vpaddw, *sums, weights, inputs);
    else ADD_PRODUCTS(vpmaddwd, vpaddd, *sums, weights, inputs);
}
#endif

enum { WEIGHTS_ARE_SIGNED = 0 };

/* Adds the products of four weights of each row, and run number `run` of 16 inputs. */
INLINE void add_run(ivec *sums, ivec weights, const int8_t *inputs, int run) {
    accumulate(1, sums, weights, repeat(LOAD(int32_t, inputs + 4 * run)));
}

INLINE void add_word_products(ivec *sums, ivec a, ivec b) { accumulate(0, sums, a, b); }

/* Adds sums times a factor, which `as_factor` made. A short sum fits the low half of its lane. */
INLINE ivec add_scaled(ivec whole, ivec sums, ivec factor, int is_short) {
    if (!is_short && !SUMS_ARE_SPLIT) return whole + sums * factor;
    add_word_products(&whole, sums, factor);
    return whole;
}

INLINE ivec in_both_halves(ivec factor) { return (ivec)(((uvec)factor & 0xFFFF) | (uvec)factor << 16); }
INLINE ivec as_factor(ivec factor, int is_short) {
    return SUMS_ARE_SPLIT ? in_both_halves(factor) : is_short ? factor & 0xFFFF : factor;
}

INLINE vec multiply_add(vec a, vec b, vec c) { return X86(fmadd_ps)(a, b, c); }
INLINE vec load_fp16(const uint8_t *source) { return X86(cvtph_ps)(LOAD(half_integers, source)); }
