/* The primitives in plain C, for any CPU. They are also the reference for what each one means. */
#include "primitives.h"

#define ISA lb_isa_portable
#define ISA_NAME "portable"
#define TILE_ROWS 2
#define TILE_PANELS 1

typedef struct {
    float lane[LB_PANEL];
} floats;
typedef union {
    uint8_t bytes[LB_PANEL][4];
    int16_t pairs[LB_PANEL][2];
} line;
typedef struct {
    int32_t lane[LB_PANEL];
} dot2;
typedef dot2 dot4;

#define EACH_LANE for (int i = 0; i < LB_PANEL; i++)
#define RETURN_LANES(type, expression)       \
    type result;                             \
    EACH_LANE result.lane[i] = (expression); \
    return result

/* A NaN in an integer lane is harmless, since its row is computed again in floats, but must be defined. */
INLINE int32_t to_integer(float whole) {
    return (int32_t)(lb_bits_from_float(whole + 0x1.8p23f) - 0x4b400000u);
}

INLINE floats splat(float x) { RETURN_LANES(floats, x); }
INLINE floats load(const float *p) { RETURN_LANES(floats, p[i]); }
INLINE floats load_halves(const uint16_t *p) { RETURN_LANES(floats, lb_float_from_half(p[i])); }
INLINE void store(float *p, floats x) { EACH_LANE p[i] = x.lane[i]; }
INLINE floats add(floats a, floats b) { RETURN_LANES(floats, a.lane[i] + b.lane[i]); }
INLINE floats sub(floats a, floats b) { RETURN_LANES(floats, a.lane[i] - b.lane[i]); }
INLINE floats mul(floats a, floats b) { RETURN_LANES(floats, a.lane[i] * b.lane[i]); }
INLINE floats divide(floats a, floats b) { RETURN_LANES(floats, a.lane[i] / b.lane[i]); }
INLINE floats fmadd(floats a, floats b, floats c) { RETURN_LANES(floats, a.lane[i] * b.lane[i] + c.lane[i]); }
/* Both give NaN when `b` is NaN. */
INLINE floats lesser(floats a, floats b) {
    RETURN_LANES(floats, a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]);
}
INLINE floats greater(floats a, floats b) {
    RETURN_LANES(floats, a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]);
}
INLINE floats absolute(floats x) { RETURN_LANES(floats, __builtin_fabsf(x.lane[i])); }
/* To the nearest whole number, ties to even, for magnitudes below 2^22. */
INLINE floats nearest(floats x) { RETURN_LANES(floats, (x.lane[i] + 0x1.8p23f) - 0x1.8p23f); }
/* For whole exponents from -127, which gives zero, to 128, which gives infinity. */
INLINE floats times_power_of_two(floats x, floats exponent) {
    RETURN_LANES(floats, x.lane[i] * lb_power_of_two(to_integer(exponent.lane[i])));
}

INLINE float largest_lane(floats x) {
    float largest = x.lane[0];
    EACH_LANE largest = x.lane[i] > largest ? x.lane[i] : largest;
    return largest;
}

INLINE float lane_total(floats x) {
    float total = 0.0f;
    EACH_LANE total += x.lane[i];
    return total;
}

INLINE void store_int8(uint8_t *p, floats whole) { EACH_LANE p[i] = (uint8_t)to_integer(whole.lane[i]); }
INLINE void store_int16(uint8_t *p, floats whole) {
    EACH_LANE((int16_t *)p)[i] = (int16_t)to_integer(whole.lane[i]);
}

INLINE line load_line(const uint8_t *p) {
    line x;
    memcpy(&x, p, sizeof x);
    return x;
}
INLINE void store_line(uint8_t *p, line x) { memcpy(p, &x, sizeof x); }

INLINE line low_nibbles(line x) {
    EACH_LANE for (int j = 0; j < 4; j++) x.bytes[i][j] &= 15;
    return x;
}

INLINE line high_nibbles(line x) {
    EACH_LANE for (int j = 0; j < 4; j++) x.bytes[i][j] >>= 4;
    return x;
}

/* The nibble at bit `shift` of each column's four bytes. */
INLINE floats nibbles_as_floats(line x, int shift) {
    RETURN_LANES(floats, (float)(load_int32(x.bytes[i]) >> shift & 15));
}

/* 32 finite e4m3 bytes as (8 + mantissa) * 2^(exponent - 7), rounded half up; 0 for exponent 0. Only
 * dot2_add reads the result, so an instruction set may order the columns as it likes. */
INLINE line int16_from_e4m3(const uint8_t *p) {
    line x;
    EACH_LANE for (int j = 0; j < 2; j++) {
        const int byte = p[2 * i + j], mantissa = byte & 0x80 ? -8 - (byte & 7) : 8 + (byte & 7);
        x.pairs[i][j] = (int16_t)((mantissa * (1 << (byte >> 3 & 15)) + 64) >> 7);
    }
    return x;
}

/* Four bytes of a row, ready to meet every column. */
typedef int32_t operand;
INLINE operand load_operand(const uint8_t *p) { return load_int32(p); }

INLINE dot2 dot2_begin(void) { RETURN_LANES(dot2, 0); }
INLINE dot2 dot2_add(dot2 sum, line w, operand x) {
    RETURN_LANES(dot2, (int32_t)((uint32_t)sum.lane[i] + (uint32_t)(w.pairs[i][0] * (int16_t)x) +
                                 (uint32_t)(w.pairs[i][1] * (int16_t)(x >> 16))));
}
INLINE floats dot2_end(dot2 sum) { RETURN_LANES(floats, (float)sum.lane[i]); }

/* From begin to end, the sum of x * (code - 8) over at most 64 depths. `sums` is the block's activations,
 * added 16 at a time; the seed is whatever this instruction set wants to know of them. */
INLINE int32_t dot4_seed(floats sums) { return (int32_t)((uint32_t)to_integer(lane_total(sums)) * -8u); }
INLINE dot4 dot4_begin(int32_t seed) { RETURN_LANES(dot4, seed); }
INLINE dot4 dot4_add(dot4 sum, line w, operand x) {
    RETURN_LANES(dot4, sum.lane[i] + w.bytes[i][0] * (int8_t)x + w.bytes[i][1] * (int8_t)(x >> 8) +
                           w.bytes[i][2] * (int8_t)(x >> 16) + w.bytes[i][3] * (int8_t)(x >> 24));
}
INLINE floats dot4_end(dot4 sum) { return dot2_end(sum); }

#include "template.h"
