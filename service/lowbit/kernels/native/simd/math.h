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

/* The functions below are long chains of dependent steps. They work in place on `n` vectors abreast, at most
 * this many, so that the CPU has several chains to overlap. */
enum { ABREAST = LANES == 16 ? 4 : LANES == 8 ? 2 : 1 };
#define EACH_VECTOR UNROLLED for (size_t v = 0; v < n; v++)

INLINE void polynomial(floats *x, size_t n, const float *coefficients, int count) {
    floats sum[ABREAST];
    EACH_VECTOR sum[v] = splat(coefficients[count - 1]);
    UNROLLED for (int i = count - 2; i >= 0; i--) EACH_VECTOR sum[v] =
        fmadd(sum[v], x[v], splat(coefficients[i]));
    EACH_VECTOR x[v] = sum[v];
}

/* 2^x to a relative 2e-7; zero below -126.5 and infinite from 127.5. */
INLINE void power_of_two(floats *x, size_t n) {
    static const float minimax[] = {1.0f,         0.69314698f,   0.24022242f,
                                    0.055507338f, 0.0096715167f, 0.0013264739f};
    floats whole[ABREAST];
    EACH_VECTOR x[v] = clip(x[v], -127.0f, 128.0f);
    EACH_VECTOR whole[v] = nearest(x[v]);
    EACH_VECTOR x[v] = sub(x[v], whole[v]);
    polynomial(x, n, minimax, 6);
    EACH_VECTOR x[v] = times_power_of_two(x[v], whole[v]);
}

/* The sigmoid, SiLU and both GELUs are (1 or x) / (1 + 2^(x * slope)). For the tanh form of GELU, a slope
 * that is linear in x * x makes that an identity. For the erf form, the slope is a minimax fit on [-6, 6]
 * that gives the normal distribution function to within 1e-7. */
INLINE void logistic(lb_activation_kind kind, floats *x, size_t n) {
    static const float for_tanh[] = {-2.3022082f, -0.10294324f};
    static const float for_erf[] = {-2.30220699f,    -0.104842864f,  1.01398138e-4f, 1.56818802e-4f,
                                    -1.09761486e-5f, 3.47222425e-7f, -4.16041113e-9f};
    floats y[ABREAST];
    EACH_VECTOR y[v] = kind == LB_GELU_TANH  ? mul(x[v], x[v])
                       : kind == LB_GELU_ERF ? lesser(mul(x[v], x[v]), splat(36.0f))
                                             : splat(-LOG2_E);
    if (kind == LB_GELU_TANH) polynomial(y, n, for_tanh, 2);
    if (kind == LB_GELU_ERF) polynomial(y, n, for_erf, 7);
    EACH_VECTOR y[v] = mul(x[v], y[v]);
    power_of_two(y, n);
    EACH_VECTOR x[v] = divide(kind == LB_SIGMOID ? splat(1.0f) : x[v], add(splat(1.0f), y[v]));
}

INLINE void activate(lb_activation a, floats *x, size_t n) {
    switch (a.kind) {
        case LB_RELU:
            EACH_VECTOR x[v] = greater(splat(0.0f), x[v]);
            break;
        case LB_CLIP:
            EACH_VECTOR x[v] = clip(x[v], a.alpha, a.beta);
            break;
        case LB_GELU_ERF:
        case LB_GELU_TANH:
        case LB_SILU:
        case LB_SIGMOID:
            logistic(a.kind, x, n);
            break;
        case LB_HARD_SWISH:
        case LB_HARD_SIGMOID:
            EACH_VECTOR {
                const floats gate = clip(fmadd(x[v], splat(a.alpha), splat(a.beta)), 0.0f, 1.0f);
                x[v] = a.kind == LB_HARD_SWISH ? mul(x[v], gate) : gate;
            }
            break;
        default:
            break;
    }
}
