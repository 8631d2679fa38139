/* Vector types and helpers, in the compiler's own vector syntax. The including file defines LANES first. */
#include <string.h>

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef int16_t shorts __attribute__((vector_size(LANES * 4))); /* 2 * LANES of them */
typedef uint16_t ushorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t halves __attribute__((vector_size(LANES * 2))); /* LANES of them */
typedef int8_t bytes __attribute__((vector_size(LANES * 2)));    /* 2 * LANES of them */
typedef struct { vec part[2]; } vec_pair;

#define LOAD(type, address) ({ type loaded_; memcpy(&loaded_, (address), sizeof loaded_); loaded_; })
#define STORE(address, value) ({ __typeof__(value) stored_ = (value); memcpy((address), &stored_, sizeof stored_); })

/* Makes a sum a new value after its loop. Otherwise GCC keeps two copies of it inside the loop, and spills. */
#if defined(__x86_64__) && !defined(LEAVE_LOOP)
#define LEAVE_LOOP(sum) __asm__ volatile("" : "+v"(sum))
#elif !defined(LEAVE_LOOP)
#define LEAVE_LOOP(sum) (void)0
#endif

INLINE vec_pair load_pair(const uint8_t *at) { return (vec_pair){{LOAD(vec, at), LOAD(vec, at + sizeof(vec))}}; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE ivec repeat(int32_t value) { return value + (ivec){0}; }
INLINE vec to_float(ivec values) { return __builtin_convertvector(values, vec); }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return choose(a < b, b, a); }
INLINE vec clamp(vec x, float limit) { return larger(choose(x > limit, splat(limit), x), splat(-limit)); }
INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7FFFFFFF); }

INLINE float sum_lanes(vec values) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += values[lane];
    return total;
}

INLINE vec load_some(const float *source, int64_t count) {
    if (count >= LANES) return LOAD(vec, source);
    vec values = {0};
    memcpy(&values, source, count * sizeof(float));
    return values;
}

INLINE void store_some(float *target, vec values, int64_t count) {
    if (count >= LANES) STORE(target, values);
    else memcpy(target, &values, count * sizeof(float));
}
