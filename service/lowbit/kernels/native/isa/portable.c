/* The primitives for any CPU. They are also the reference for what each one means. */
#define ISA lb_isa_portable
#define ISA_NAME "portable"
#define LANES 4
#define TILE_ROWS 2 /* with TILE_PANELS, the largest tile whose sums fit the registers */
#define TILE_PANELS 1

#include "simd/vector.h"

/* A vector as an array, which compilers vectorise as well as they can. */
typedef union {
    floats vector;
    line integers;
    float real[LB_PANEL];
    uint32_t whole[LB_PANEL];
    int16_t pairs[LB_PANEL][2];
    uint8_t bytes[LB_PANEL][4];
} lanes;

#define EACH_LANE for (int i = 0; i < LB_PANEL; i++)
#define OF(x) ((lanes)(x))
#define RETURN_LANES(whole_vector, lane, expression) \
    lanes result;                                    \
    EACH_LANE result.lane[i] = (expression);         \
    return result.whole_vector

INLINE floats load_halves(const uint16_t *p) { RETURN_LANES(vector, real, lb_float_from_half(p[i])); }
INLINE floats fmadd(floats a, floats b, floats c) { return add(mul(a, b), c); }
INLINE reals choose(ints mask, reals a, reals b) { return (reals)((mask & (ints)a) | (~mask & (ints)b)); }
/* Both give NaN when `b` is NaN. */
INLINE floats lesser(floats a, floats b) {
    RETURN_PARTS(floats, choose(a.part[i] < b.part[i], a.part[i], b.part[i]));
}
INLINE floats greater(floats a, floats b) {
    RETURN_PARTS(floats, choose(a.part[i] > b.part[i], a.part[i], b.part[i]));
}

INLINE float largest_lane(floats x) {
    float largest = OF(x).real[0];
    EACH_LANE largest = OF(x).real[i] > largest ? OF(x).real[i] : largest;
    return largest;
}

/* The lanes added by their index modulo 4. */
INLINE quad fold_sums(floats x) { return (x.part[0] + x.part[2]) + (x.part[1] + x.part[3]); }
/* Exchanges lanes 0 and 1, 2 and 3, and so on. */
INLINE floats swap_neighbours(floats x) {
    RETURN_PARTS(floats, ((reals){x.part[i][1], x.part[i][0], x.part[i][3], x.part[i][2]}));
}

/* To the nearest, ties to even, for magnitudes below 2^22. */
INLINE line to_integers(floats x) {
    RETURN_PARTS(line, (ints)((unsigneds)(x.part[i] + SHIFTER) - 0x4b400000));
}
INLINE void store_int8(uint8_t *p, line integers) {
    const lanes x = OF(integers);
    EACH_LANE p[i] = (uint8_t)x.whole[i];
}
INLINE void store_int16(uint8_t *p, line integers) {
    const lanes x = OF(integers);
    EACH_LANE((uint16_t *)p)[i] = (uint16_t)x.whole[i];
}

/* 32 finite e4m3 bytes as (8 + mantissa) * 2^(exponent - 7), rounded half up; 0 for exponent 0. */
INLINE line int16_from_e4m3(const uint8_t *p) {
    lanes x;
    EACH_LANE for (int j = 0; j < 2; j++) {
        const int byte = p[2 * i + j], mantissa = byte & 0x80 ? -8 - (byte & 7) : 8 + (byte & 7);
        x.pairs[i][j] = (int16_t)((mantissa * (1 << (byte >> 3 & 15)) + 64) >> 7);
    }
    return x.integers;
}

/* Four bytes of a row, in every lane. */
INLINE ints broadcast(const uint8_t *p) { return splat_int32(load_int32(p)).part[0]; }

/* Sums of int16 x int16, two depths at a step, starting from zero. */
INLINE void dot2_add(line *sum, line weights, ints x) {
    lanes w = OF(weights), products;
    EACH_LANE products.whole[i] =
        (uint32_t)(w.pairs[i][0] * (int16_t)x[0]) + (uint32_t)(w.pairs[i][1] * (x[0] >> 16));
    *sum = add_integers(*sum, products.integers);
}

/* Sums of unsigned code x int8 over at most 64 depths, four at a step. With NARROW_SUMS, a column has two
 * int16 sums in place of one int32. A CPU that multiplies only signed bytes first takes CODE_OFFSET_REMOVED
 * off int8's codes. */
#define NARROW_SUMS 1
#define CODE_OFFSET_REMOVED 0
INLINE line remove_code_offset(line codes) { return codes; }
INLINE line dot4_begin(const uint8_t *seed) { return splat_int32(load_int32(seed)); }
INLINE void dot4_add(line *sum, line weights, ints four) {
    typedef int16_t halves __attribute__((vector_size(4 * LANES)));
    typedef uint16_t unsigned_halves __attribute__((vector_size(4 * LANES)));
    const halves even_x = (halves)((unsigned_halves)four << 8) >> 8, odd_x = (halves)four >> 8;
    EACH_PART {
        const unsigned_halves w = (unsigned_halves)weights.part[i];
        sum->part[i] = (ints)((unsigned_halves)sum->part[i] + (w & 255) * (unsigned_halves)even_x +
                              (w >> 8) * (unsigned_halves)odd_x);
    }
}
INLINE floats dot4_end(line sum) {
    EACH_PART sum.part[i] = ((ints)((unsigneds)sum.part[i] << 16) >> 16) + (sum.part[i] >> 16);
    return to_floats(sum);
}

#include "simd/kernels.h"
