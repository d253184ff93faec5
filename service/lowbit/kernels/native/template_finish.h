/* Turns a panel's sums into output: scale, bias, residual and activation. */
#pragma once

INLINE floats polynomial(floats x, const float *coefficients, int count) {
    floats sum = splat(coefficients[count - 1]);
    UNROLLED for (int i = count - 2; i >= 0; i--) sum = fmadd(sum, x, splat(coefficients[i]));
    return sum;
}

/* 2^x to a relative 2e-7. It is infinite from 127.5 up, and never below 2^-126. */
INLINE floats power_of_two(floats x) {
    static const float minimax[] = {1.0f, 0.69314698f, 0.24022242f, 0.055507338f, 0.0096715167f, 0.0013264739f};
    x = lesser(greater(x, splat(-126.0f)), splat(128.0f));
    const floats whole = nearest(x);
    return times_power_of_two(polynomial(sub(x, whole), minimax, 6), whole);
}

/* Both GELUs are x / (1 + 2^(x * p(x * x))). For the tanh form that is an identity. For the erf form, p is
 * a minimax fit on [-6, 6] that gives the normal distribution function to within 1e-7. */
INLINE floats gelu(floats x, bool tanh_form) {
    static const float for_tanh[] = {-2.3022082f, -0.10294324f};
    static const float for_erf[] = {-2.30220699f,     -0.104842864f,  1.01398138e-4f, 1.56818802e-4f,
                                    -1.09761486e-5f, 3.47222425e-7f, -4.16041113e-9f};
    const floats square = mul(x, x);
    const floats slope = tanh_form ? polynomial(square, for_tanh, 2) : polynomial(lesser(square, splat(36.0f)), for_erf, 7);
    return divide(x, add(splat(1.0f), power_of_two(mul(x, slope))));
}

INLINE void finish_rows(const lb_finish *f, lb_activation activation, bool whole_panel) {
    const floats factors = load(f->factors), bias = load(f->bias);
    const float *const sums = f->sums, *const residual = f->residual;
    const size_t *const indices = f->row_indices, stride = f->row_stride, bytes = f->columns * sizeof(float);
    float *const output = f->output, partial[LB_PANEL] = {0};
    for (size_t row = 0, count = f->row_count; row < count; row++) {
        const size_t at = indices[row] * stride;
        floats y = fmadd(load(sums + row * LB_PANEL), factors, bias);
        if (residual) y = add(y, load(whole_panel ? residual + at : memcpy(partial, residual + at, bytes)));
        if (activation == LB_RELU) y = greater(splat(0.0f), y);
        if (activation == LB_GELU_ERF || activation == LB_GELU_TANH) y = gelu(y, activation == LB_GELU_TANH);
        store(whole_panel ? output + at : partial, y);
        if (!whole_panel) memcpy(output + at, partial, bytes);
    }
}

static void finish(const lb_finish *f) {
    if (f->columns < LB_PANEL) {
        finish_rows(f, f->activation, false);
        return;
    }
    UNROLLED for (lb_activation each = LB_IDENTITY; each <= LB_GELU_TANH; each++)
        if (f->activation == each) finish_rows(f, each, true);
}
