/* Turns a chunk's sums into output: scale, bias, residual and activation. */
#pragma once

/* Up to 16 values, padded with `fill`. */
INLINE floats load_some(const float *p, size_t count, float fill) {
    if (count >= LB_PANEL) return load(p);
    float padded[LB_PANEL];
    store(padded, splat(fill));
    return load(memcpy(padded, p, count * sizeof(float)));
}

INLINE void store_some(float *p, size_t count, floats x) {
    float padded[LB_PANEL];
    store(count >= LB_PANEL ? p : padded, x);
    if (count < LB_PANEL) memcpy(p, padded, count * sizeof(float));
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
    x = lesser(splat(128.0f), greater(splat(-127.0f), x));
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

INLINE void finish_rows(const lb_finish *f, lb_activation activation, size_t columns) {
    const float *sums = f->sums, *const residual = f->residual;
    const size_t *const indices = f->row_indices, stride = f->row_stride;
    float *const output = f->output;
    for (size_t row = 0, count = f->row_count; row < count; row++) {
        const size_t start = indices[row] * stride;
        /* Rows are too far apart for the hardware to see them coming. */
        const size_t ahead = indices[lb_min(row + 8, count - 1)] * stride;
        for (size_t k = 0; k < columns; k += LB_PANEL) {
            if (residual) __builtin_prefetch(residual + ahead + k);
            __builtin_prefetch(output + ahead + k, 1);
        }
        for (size_t k = 0; k < columns; k += LB_PANEL, sums += LB_PANEL) {
            floats y = fmadd(load(sums), load(f->factors + k), load(f->bias + k));
            if (residual) y = add(y, load_some(residual + start + k, columns - k, 0.0f));
            if (activation == LB_RELU) y = greater(splat(0.0f), y);
            if (activation == LB_GELU_ERF || activation == LB_GELU_TANH)
                y = gelu(y, activation == LB_GELU_TANH);
            store_some(output + start + k, columns - k, y);
        }
    }
}

static void finish(const lb_finish *f) {
    if (f->columns < TILE_PANELS * LB_PANEL) {
        finish_rows(f, f->activation, f->columns);
        return;
    }
    UNROLLED for (lb_activation each = LB_IDENTITY; each <= LB_GELU_TANH; each++) if (f->activation == each)
        finish_rows(f, each, TILE_PANELS * LB_PANEL);
}
