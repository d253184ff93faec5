/* The primitives for NEON with the dot-product extension: 16 columns are four registers. */
#include <arm_neon.h>

#define ISA lb_isa_neon
#define ISA_NAME "neon"
#define LANES 4
#define TILE_ROWS 6
#define TILE_PANELS 1

#include "simd/vector.h"

INLINE ints broadcast(const uint8_t *p) { return splat_int32(load_int32(p)).part[0]; }
INLINE floats load_halves(const uint16_t *p) {
    RETURN_PARTS(floats, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p + 4 * i))));
}
INLINE floats fmadd(floats a, floats b, floats c) {
    RETURN_PARTS(floats, vfmaq_f32(c.part[i], a.part[i], b.part[i]));
}
INLINE floats lesser(floats a, floats b) { RETURN_PARTS(floats, vminq_f32(a.part[i], b.part[i])); }
INLINE floats greater(floats a, floats b) { RETURN_PARTS(floats, vmaxq_f32(a.part[i], b.part[i])); }

INLINE float largest_lane(floats x) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.part[0], x.part[1]), vmaxq_f32(x.part[2], x.part[3])));
}
INLINE quad fold_sums(floats x) { return (x.part[0] + x.part[2]) + (x.part[1] + x.part[3]); }
INLINE floats swap_neighbours(floats x) { RETURN_PARTS(floats, vrev64q_f32(x.part[i])); }
INLINE line to_integers(floats x) { RETURN_PARTS(line, vcvtnq_s32_f32(x.part[i])); }

INLINE int16x8_t to_int16(line whole, int half) {
    return vcombine_s16(vmovn_s32(whole.part[2 * half]), vmovn_s32(whole.part[2 * half + 1]));
}
INLINE void store_int16(uint8_t *p, line whole) {
    vst1q_s16((int16_t *)p, to_int16(whole, 0)), vst1q_s16((int16_t *)p + 8, to_int16(whole, 1));
}
INLINE void store_int8(uint8_t *p, line whole) {
    vst1q_s8((int8_t *)p, vcombine_s8(vmovn_s16(to_int16(whole, 0)), vmovn_s16(to_int16(whole, 1))));
}

INLINE line int16_from_e4m3(const uint8_t *p) {
    line result;
    UNROLLED for (int half = 0; half < 2; half++) {
        const uint8x16_t bytes = vld1q_u8(p + 16 * half);
        const int8x16_t size = vreinterpretq_s8_u8(vorrq_u8(vandq_u8(bytes, vdupq_n_u8(7)), vdupq_n_u8(8)));
        const int8x16_t mantissa = vbslq_s8(vtstq_u8(bytes, vdupq_n_u8(0x80)), vnegq_s8(size), size);
        const int8x16_t shift =
            vsubq_s8(vreinterpretq_s8_u8(vshrq_n_u8(vshlq_n_u8(bytes, 1), 4)), vdupq_n_s8(7));
        result.part[2 * half] =
            vreinterpretq_s32_s16(vrshlq_s16(vmovl_s8(vget_low_s8(mantissa)), vmovl_s8(vget_low_s8(shift))));
        result.part[2 * half + 1] =
            vreinterpretq_s32_s16(vrshlq_s16(vmovl_high_s8(mantissa), vmovl_high_s8(shift)));
    }
    return result;
}

#define NARROW_SUMS 0
#define CODE_OFFSET_REMOVED 128
INLINE line remove_code_offset(line codes) { RETURN_PARTS(line, codes.part[i] ^ (int32_t)0x80808080); }
INLINE line dot4_begin(const uint8_t *seed) { return splat_int32(load_int32(seed)); }
INLINE void dot4_add(line *sum, line w, ints x) {
    EACH_PART sum->part[i] = vdotq_s32(sum->part[i], (int8x16_t)w.part[i], (int8x16_t)x);
}
INLINE floats dot4_end(line sum) { return to_floats(sum); }

INLINE void dot2_add(line *sum, line w, ints x) {
    const int16x4_t pair = vget_low_s16((int16x8_t)x);
    UNROLLED for (int half = 0; half < 2; half++) {
        const int16x8_t low = (int16x8_t)w.part[2 * half], high = (int16x8_t)w.part[2 * half + 1];
        const int16x8_t first = vuzp1q_s16(low, high), second = vuzp2q_s16(low, high);
        ints *const part = &sum->part[2 * half];
        part[0] = vmlal_lane_s16(vmlal_lane_s16(part[0], vget_low_s16(first), pair, 0), vget_low_s16(second),
                                 pair, 1);
        part[1] = vmlal_high_lane_s16(vmlal_high_lane_s16(part[1], first, pair, 0), second, pair, 1);
    }
}

#include "simd/kernels.h"
