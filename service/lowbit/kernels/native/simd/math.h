/* Reductions, exponentials and activation functions. */
#pragma once

#define LOG2_E 1.44269504f

INLINE float lane_total(floats x) {
    const quad four = fold_sums(x);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE floats clip(floats x, float least, float most) {
    return lesser(splat(most), greater(splat(least), x));
}

INLINE floats polynomial(floats x, const float *coefficients, int count) {
    floats sum = splat(coefficients[count - 1]);
    UNROLLED for (int i = count - 2; i >= 0; i--) sum = fmadd(sum, x, splat(coefficients[i]));
    return sum;
}

/* 2^x to a relative 2e-7; zero below -126.5 and infinite from 127.5. */
INLINE floats power_of_two(floats x) {
    static const float minimax[] = {1.0f,         0.69314698f,   0.24022242f,
                                    0.055507338f, 0.0096715167f, 0.0013264739f};
    x = clip(x, -127.0f, 128.0f);
    const floats whole = nearest(x);
    return times_power_of_two(polynomial(sub(x, whole), minimax, 6), whole);
}

/* Both GELUs are x / (1 + 2^(x * p(x * x))). For the tanh form that is an identity. For the erf form, p is
 * a minimax fit on [-6, 6] that gives the normal distribution function to within 1e-7. */
INLINE floats gelu(floats x, bool tanh_form) {
    static const float for_tanh[] = {-2.3022082f, -0.10294324f};
    static const float for_erf[] = {-2.30220699f,    -0.104842864f,  1.01398138e-4f, 1.56818802e-4f,
                                    -1.09761486e-5f, 3.47222425e-7f, -4.16041113e-9f};
    const floats square = mul(x, x);
    const floats slope =
        tanh_form ? polynomial(square, for_tanh, 2) : polynomial(lesser(square, splat(36.0f)), for_erf, 7);
    return divide(x, add(splat(1.0f), power_of_two(mul(x, slope))));
}

INLINE floats activate(lb_activation a, floats x) {
    switch (a.kind) {
        case LB_RELU:
            return greater(splat(0.0f), x);
        case LB_CLIP:
            return clip(x, a.alpha, a.beta);
        case LB_GELU_ERF:
            return gelu(x, false);
        case LB_GELU_TANH:
            return gelu(x, true);
        case LB_SILU:
        case LB_SIGMOID:
            return divide(a.kind == LB_SILU ? x : splat(1.0f),
                          add(splat(1.0f), power_of_two(mul(x, splat(-LOG2_E)))));
        case LB_HARD_SWISH:
        case LB_HARD_SIGMOID: {
            const floats gate = clip(fmadd(x, splat(a.alpha), splat(a.beta)), 0.0f, 1.0f);
            return a.kind == LB_HARD_SWISH ? mul(x, gate) : gate;
        }
        default:
            return x;
    }
}
