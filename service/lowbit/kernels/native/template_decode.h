/* Decodes one chunk of a panel into the form that a tile reads. */
#pragma once

static void floats_from_fp16(const lb_chunk *chunk, float *out) {
    const uint16_t *halves = (const uint16_t *)chunk->weights;
    for (size_t i = 0, count = chunk->depth * LB_PANEL; i < count; i += LB_PANEL)
        store(out + i, load_halves(halves + i));
}

INLINE void halves_from(lb_format format, const uint8_t *restrict bytes, size_t count,
                        uint16_t *restrict out) {
    for (size_t i = 0; i < count; i += 2 * LB_PANEL)
        for (size_t lane = 0; lane < LB_PANEL; lane++) {
            out[i + lane] = lb_half_from_fp8(format, bytes[i + 2 * lane]);
            out[i + LB_PANEL + lane] = lb_half_from_fp8(format, bytes[i + 2 * lane + 1]);
        }
}

static void halves_from_fp8(const lb_chunk *chunk, lb_format format, uint16_t *out) {
    UNROLLED for (lb_format each = LB_E4M3FNUZ; each <= LB_E5M2; each++) if (format == each)
        halves_from(each, chunk->weights, chunk->weight_bytes, out);
}

static void int16_from_fp8(const lb_chunk *chunk, uint8_t *out) {
    const uint8_t *bytes = chunk->weights;
    for (size_t i = 0, count = chunk->weight_bytes; i < count; i += 2 * LB_PANEL)
        store_line(out + 2 * i, int16_from_e4m3(bytes + i));
}

static void codes_from_int4(const lb_chunk *chunk, size_t group_size, uint8_t *out) {
    const uint8_t *bytes = chunk->weights, *end = bytes + chunk->weight_bytes;
    for (; bytes < end; bytes += LB_LINE_BYTES)
        for (size_t k = 0; k < group_size; k += 8, bytes += LB_LINE_BYTES, out += 2 * LB_LINE_BYTES) {
            line packed = load_line(bytes);
            store_line(out, low_nibbles(packed));
            store_line(out + LB_LINE_BYTES, high_nibbles(packed));
        }
}

static void floats_from_int4(const lb_chunk *chunk, size_t group_size, float *restrict out) {
    const uint8_t *bytes = chunk->weights, *end = bytes + chunk->weight_bytes;
    for (; bytes < end; bytes += LB_LINE_BYTES) {
        const uint16_t *ranges = (const uint16_t *)(bytes + group_size * LB_PANEL / 2);
        const floats scale = load_halves(ranges), bias = load_halves(ranges + LB_PANEL);
        for (size_t k = 0; k < group_size; k += 8, bytes += LB_LINE_BYTES)
            UNROLLED for (int j = 0; j < 8; j++, out += LB_PANEL)
                store(out, fmadd(nibbles_as_floats(load_line(bytes), j % 4 * 8 + j / 4 * 4), scale, bias));
    }
}
