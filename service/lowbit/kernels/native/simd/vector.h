/* Vectors of 16 columns, and the primitives that every instruction set spells the same way.
 *
 * An instruction set's file defines LANES, the floats in one register, before it includes this. It then adds
 * the primitives that isa/portable.c describes, and includes kernels.h. */
#pragma once

#include "isa/isa.h"

enum { PARTS = LB_PANEL / LANES };
typedef float reals __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t unsigneds __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));
typedef ints unaligned __attribute__((aligned(1)));

typedef struct {
    reals part[PARTS];
} floats;
/* Four bytes for each column: codes, or their sum. */
typedef struct {
    ints part[PARTS];
} line;

#define EACH_PART UNROLLED for (int i = 0; i < PARTS; i++)
#define RETURN_PARTS(type, expression)       \
    type result;                             \
    EACH_PART result.part[i] = (expression); \
    return result

INLINE int32_t load_int32(const uint8_t *p) { return *(const int32_t *)memcpy(&(int32_t){0}, p, 4); }
INLINE line splat_int32(int32_t x) { RETURN_PARTS(line, x + (ints){0}); }
INLINE line load_line(const uint8_t *p) { RETURN_PARTS(line, ((const unaligned *)p)[i]); }
INLINE void store_line(uint8_t *p, line x) { EACH_PART((unaligned *)p)[i] = x.part[i]; }
INLINE floats splat(float x) { RETURN_PARTS(floats, x - (reals){0}); }
INLINE floats load(const float *p) { RETURN_PARTS(floats, (reals)((const unaligned *)p)[i]); }
INLINE void store(float *p, floats x) { EACH_PART((unaligned *)p)[i] = (ints)x.part[i]; }
INLINE floats add(floats a, floats b) { RETURN_PARTS(floats, a.part[i] + b.part[i]); }
INLINE floats sub(floats a, floats b) { RETURN_PARTS(floats, a.part[i] - b.part[i]); }
INLINE floats mul(floats a, floats b) { RETURN_PARTS(floats, a.part[i] * b.part[i]); }
INLINE floats divide(floats a, floats b) { RETURN_PARTS(floats, a.part[i] / b.part[i]); }
INLINE floats absolute(floats x) { RETURN_PARTS(floats, (reals)((ints)x.part[i] & INT32_MAX)); }
INLINE floats to_floats(line x) { RETURN_PARTS(floats, __builtin_convertvector(x.part[i], reals)); }

/* Adding this pushes a float's fraction off the end, which rounds magnitudes below 2^22 to nearest even. */
#define SHIFTER 0x1.8p23f
INLINE floats nearest(floats x) { RETURN_PARTS(floats, (x.part[i] + SHIFTER) - SHIFTER); }

/* For whole exponents from -127, which gives zero, to 128, which gives infinity. */
INLINE floats times_power_of_two(floats x, floats exponent) {
    RETURN_PARTS(floats, x.part[i] * (reals)((unsigneds)(exponent.part[i] + (SHIFTER + 127)) << 23));
}

INLINE line low_nibbles(line x) { RETURN_PARTS(line, x.part[i] & 0x0f0f0f0f); }
INLINE line high_nibbles(line x) { RETURN_PARTS(line, x.part[i] >> 4 & 0x0f0f0f0f); }
/* The nibble at bit `shift` of each column's four bytes. */
INLINE floats nibbles_as_floats(line x, int shift) {
    RETURN_PARTS(floats, __builtin_convertvector(x.part[i] >> shift & 15, reals));
}

/* `x`, with NaN wherever `other` has one. */
INLINE floats with_nans_of(floats x, floats other) {
    RETURN_PARTS(floats, (reals)((ints)x.part[i] | (other.part[i] != other.part[i])));
}

INLINE line add_integers(line a, line b) {
    RETURN_PARTS(line, (ints)((unsigneds)a.part[i] + (unsigneds)b.part[i]));
}
/* Each column's two int16, from the low 16 bits of `first` and `second`. */
INLINE line int16_pairs(floats first, floats second) {
    RETURN_PARTS(line, ((ints)first.part[i] & 0xffff) | (ints)((unsigneds)second.part[i] << 16));
}
/* The byte at bit `shift` of each column's four, less 128. */
INLINE floats codes_as_floats(line x, int shift) {
    RETURN_PARTS(floats, __builtin_convertvector((x.part[i] >> shift & 255) - 128, reals));
}

/* All bits set in the first `count` lanes, of at most 16. */
INLINE line lane_mask(size_t count) {
    static const int32_t ramp[2 * LB_PANEL] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                               -1, -1, -1, -1, -1, -1, -1, -1};
    return load_line((const uint8_t *)(ramp + LB_PANEL - count));
}

/* The first `count` lanes of `x`, and then `fill`. */
INLINE floats first_lanes(floats x, size_t count, float fill) {
    const line mask = lane_mask(count);
    RETURN_PARTS(floats,
                 (reals)((mask.part[i] & (ints)x.part[i]) | (~mask.part[i] & (ints)splat(fill).part[i])));
}

#ifndef HAS_MASKED_MOVES
/* Up to 16 values, padded with `fill`. */
INLINE floats load_some(const float *p, size_t count, float fill) {
    if (count >= LB_PANEL) return load(p);
    floats x = splat(fill);
    EACH_PART {
        const size_t first = (size_t)i * LANES;
        if (count >= first + LANES) {
            x.part[i] = (reals)((const unaligned *)p)[i];
        } else if (count > first) {
            reals padded = x.part[i];
            x.part[i] = *(const reals *)memcpy(&padded, p + first, (count - first) * sizeof(float));
        }
    }
    return x;
}

INLINE void store_some(float *p, size_t count, floats x) {
    if (count >= LB_PANEL) return store(p, x);
    EACH_PART {
        const size_t first = (size_t)i * LANES;
        const reals part = x.part[i];
        if (count >= first + LANES)
            ((unaligned *)p)[i] = (ints)part;
        else if (count > first)
            memcpy(p + first, &part, (count - first) * sizeof(float));
    }
}
#endif
