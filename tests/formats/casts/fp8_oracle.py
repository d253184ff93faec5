"""fp8 in exact rational arithmetic, built from the bit fields without NumPy or ml_dtypes."""

import bisect
import functools
import math
from fractions import Fraction

MANTISSA_BITS_AND_BIAS = {"e4m3fnuz": (3, 8), "e5m2fnuz": (2, 16), "e4m3fn": (3, 7), "e5m2": (2, 15)}
LARGEST_CODE = {"e4m3fnuz": 0x7F, "e5m2fnuz": 0x7F, "e4m3fn": 0x7E, "e5m2": 0x7B}
FORMATS = list(LARGEST_CODE)


@functools.cache
def ladder(name):
    """The value of each positive code, and of one more past the largest, where overflow lands."""
    mantissa_bits, bias = MANTISSA_BITS_AND_BIAS[name]
    fields = [divmod(code, 2**mantissa_bits) for code in range(LARGEST_CODE[name] + 2)]
    return [
        (Fraction(mantissa, 2**mantissa_bits) + (exponent > 0)) * Fraction(2) ** (max(exponent, 1) - bias)
        for exponent, mantissa in fields
    ]


def decode(code, name):
    sign, magnitude = (-1.0 if code & 0x80 else 1.0), code & 0x7F
    if name == "e5m2" and magnitude == 0x7C:
        return sign * math.inf
    if magnitude > LARGEST_CODE[name] or (name.endswith("uz") and code == 0x80):
        return math.nan
    return sign * float(ladder(name)[magnitude])


def nearest_code(magnitude, name):
    steps = ladder(name)
    above = min(bisect.bisect_left(steps, magnitude), len(steps) - 1)
    return min({max(above - 1, 0), above}, key=lambda code: (abs(steps[code] - magnitude), code % 2))


def rounded(x, name, log2_scale=0, nan_on_overflow=True):
    """The fp8 value that `x * 2**log2_scale` must become."""
    beyond = math.copysign(math.inf, x) if name == "e5m2" else math.nan
    if not math.isfinite(x):
        return x if math.isnan(x) else beyond
    code = nearest_code(abs(Fraction(x)) * Fraction(2) ** log2_scale, name)
    if code > LARGEST_CODE[name] and nan_on_overflow:
        return beyond
    if code == 0 and name.endswith("uz"):
        return 0.0
    return math.copysign(ladder(name)[min(code, LARGEST_CODE[name])], x)


def mse(values, name, log2_scale):
    """The exact error of a round trip, or None if a value overflows."""
    results = [rounded(x, name, log2_scale) for x in values]
    if not all(map(math.isfinite, results)):
        return None
    back = [Fraction(result) / Fraction(2) ** log2_scale for result in results]
    return sum((Fraction(x) - y) ** 2 for x, y in zip(values, back, strict=True)) / len(values)
