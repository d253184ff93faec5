/* The primitives for NEON with the dot-product extension: 16 columns are four registers. */
#include <arm_neon.h>

#include "primitives.h"

#define ISA lb_isa_neon
#define ISA_NAME "neon"
#define TILE_ROWS 6
#define TILE_PANELS 1

typedef struct {
    float32x4_t part[4];
} floats;
typedef struct {
    uint8x16_t part[4];
} line;
typedef struct {
    int32x4_t part[4];
} dot2;
typedef dot2 dot4;

#define EACH_PART UNROLLED for (int i = 0; i < 4; i++)
#define RETURN_PARTS(type, expression)       \
    type result;                             \
    EACH_PART result.part[i] = (expression); \
    return result

INLINE floats splat(float x) { RETURN_PARTS(floats, vdupq_n_f32(x)); }
INLINE floats load(const float *p) { RETURN_PARTS(floats, vld1q_f32(p + 4 * i)); }
INLINE floats load_halves(const uint16_t *p) {
    RETURN_PARTS(floats, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p + 4 * i))));
}
INLINE void store(float *p, floats x) { EACH_PART vst1q_f32(p + 4 * i, x.part[i]); }
INLINE floats add(floats a, floats b) { RETURN_PARTS(floats, vaddq_f32(a.part[i], b.part[i])); }
INLINE floats sub(floats a, floats b) { RETURN_PARTS(floats, vsubq_f32(a.part[i], b.part[i])); }
INLINE floats mul(floats a, floats b) { RETURN_PARTS(floats, vmulq_f32(a.part[i], b.part[i])); }
INLINE floats divide(floats a, floats b) { RETURN_PARTS(floats, vdivq_f32(a.part[i], b.part[i])); }
INLINE floats fmadd(floats a, floats b, floats c) {
    RETURN_PARTS(floats, vfmaq_f32(c.part[i], a.part[i], b.part[i]));
}
INLINE floats lesser(floats a, floats b) { RETURN_PARTS(floats, vminq_f32(a.part[i], b.part[i])); }
INLINE floats greater(floats a, floats b) { RETURN_PARTS(floats, vmaxq_f32(a.part[i], b.part[i])); }
INLINE floats absolute(floats x) { RETURN_PARTS(floats, vabsq_f32(x.part[i])); }
INLINE floats nearest(floats x) { RETURN_PARTS(floats, vrndnq_f32(x.part[i])); }

INLINE floats times_power_of_two(floats x, floats exponent) {
    const floats bits = fmadd(exponent, splat(0x1p23f), splat(127 * 0x1p23f));
    RETURN_PARTS(floats, vmulq_f32(x.part[i], vreinterpretq_f32_s32(vcvtq_s32_f32(bits.part[i]))));
}

INLINE float largest_lane(floats x) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.part[0], x.part[1]), vmaxq_f32(x.part[2], x.part[3])));
}
INLINE float lane_total(floats x) {
    return vaddvq_f32(vaddq_f32(vaddq_f32(x.part[0], x.part[1]), vaddq_f32(x.part[2], x.part[3])));
}

INLINE int16x8_t to_int16(floats whole, int half) {
    return vcombine_s16(vmovn_s32(vcvtq_s32_f32(whole.part[2 * half])),
                        vmovn_s32(vcvtq_s32_f32(whole.part[2 * half + 1])));
}
INLINE void store_int16(uint8_t *p, floats whole) {
    vst1q_s16((int16_t *)p, to_int16(whole, 0)), vst1q_s16((int16_t *)p + 8, to_int16(whole, 1));
}
INLINE void store_int8(uint8_t *p, floats whole) {
    vst1q_s8((int8_t *)p, vcombine_s8(vmovn_s16(to_int16(whole, 0)), vmovn_s16(to_int16(whole, 1))));
}

INLINE line load_line(const uint8_t *p) { RETURN_PARTS(line, vld1q_u8(p + 16 * i)); }
INLINE void store_line(uint8_t *p, line x) { EACH_PART vst1q_u8(p + 16 * i, x.part[i]); }
INLINE line low_nibbles(line x) { RETURN_PARTS(line, vandq_u8(x.part[i], vdupq_n_u8(15))); }
INLINE line high_nibbles(line x) { RETURN_PARTS(line, vshrq_n_u8(x.part[i], 4)); }
INLINE floats nibbles_as_floats(line x, int shift) {
    RETURN_PARTS(floats,
                 vcvtq_f32_u32(vandq_u32(vshlq_u32(vreinterpretq_u32_u8(x.part[i]), vdupq_n_s32(-shift)),
                                         vdupq_n_u32(15))));
}

/* Gives the first depth's 16 columns, then the second's. */
INLINE line int16_from_e4m3(const uint8_t *p) {
    const uint8x16x2_t depths = vld2q_u8(p);
    line result;
    UNROLLED for (int depth = 0; depth < 2; depth++) {
        const uint8x16_t bytes = depths.val[depth];
        const int8x16_t size = vreinterpretq_s8_u8(vorrq_u8(vandq_u8(bytes, vdupq_n_u8(7)), vdupq_n_u8(8)));
        const int8x16_t mantissa = vbslq_s8(vtstq_u8(bytes, vdupq_n_u8(0x80)), vnegq_s8(size), size);
        const int8x16_t shift =
            vsubq_s8(vreinterpretq_s8_u8(vshrq_n_u8(vshlq_n_u8(bytes, 1), 4)), vdupq_n_s8(7));
        result.part[2 * depth] =
            vreinterpretq_u8_s16(vrshlq_s16(vmovl_s8(vget_low_s8(mantissa)), vmovl_s8(vget_low_s8(shift))));
        result.part[2 * depth + 1] =
            vreinterpretq_u8_s16(vrshlq_s16(vmovl_high_s8(mantissa), vmovl_high_s8(shift)));
    }
    return result;
}

typedef int32_t operand;
INLINE operand load_operand(const uint8_t *p) { return load_int32(p); }

INLINE dot4 dot4_begin(int32_t seed) { RETURN_PARTS(dot4, vdupq_n_s32(seed)); }
INLINE int32_t dot4_seed(floats sums) {
    return vgetq_lane_s32(vcvtq_s32_f32(vdupq_n_f32(-8.0f * lane_total(sums))), 0);
}
INLINE dot4 dot4_add(dot4 sum, line w, operand x) {
    RETURN_PARTS(
        dot4, vdotq_s32(sum.part[i], vreinterpretq_s8_u8(w.part[i]), vreinterpretq_s8_s32(vdupq_n_s32(x))));
}
INLINE floats dot4_end(dot4 sum) { RETURN_PARTS(floats, vcvtq_f32_s32(sum.part[i])); }

INLINE dot2 dot2_begin(void) { return dot4_begin(0); }
INLINE dot2 dot2_add(dot2 sum, line w, operand x) {
    const int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(x));
    UNROLLED for (int half = 0; half < 2; half++) {
        const int16x8_t first = vreinterpretq_s16_u8(w.part[half]),
                        second = vreinterpretq_s16_u8(w.part[2 + half]);
        int32x4_t *const part = &sum.part[2 * half];
        part[0] = vmlal_lane_s16(vmlal_lane_s16(part[0], vget_low_s16(first), pair, 0), vget_low_s16(second),
                                 pair, 1);
        part[1] = vmlal_high_lane_s16(vmlal_high_lane_s16(part[1], first, pair, 0), second, pair, 1);
    }
    return sum;
}
INLINE floats dot2_end(dot2 sum) { return dot4_end(sum); }

#include "template.h"
