"""exp, log and their relatives as vector arithmetic. LLVM alone would call C for each lane.

Each brings its argument into a short range, where a Taylor series is exact to the last digit.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnx_numpy.ir import Reg


class Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]
    """ln 2 in two parts. The first is short, so that whole multiples of it are exact."""
    exp_terms: int
    log_terms: int


FORMATS = {
    "float32": Format("int32", 23, 127, (0.693359375, -2.1219444005469057e-4), 7, 5),
    "float64": Format("int64", 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), 13, 11),
}


def exp(x: Reg) -> Reg:
    """Results too small to be normal numbers are 0, since subnormal numbers are slow."""
    form = FORMATS[x.dtype]
    power, r = _range_reduce(x, form.ln2)
    y = _horner(r, [1 / math.factorial(k) for k in range(form.exp_terms + 1)])
    y = (y.bits(form.integer) + power).bits(x.dtype)
    low, high = _exp_bounds(x.dtype)
    return x.fn.select(x <= low, 0, x.fn.select(x <= high, y, x + math.inf))  # NaN fails both


def expm1(x: Reg) -> Reg:
    fn, ln2 = x.fn, FORMATS[x.dtype].ln2
    # Above 40 the result rounds to exp(x), and below -40 to -1.
    return fn.select(x < 40, _moderate_expm1(fn.select(x < -40, -40, x), ln2), exp(x))


def tanh(x: Reg) -> Reg:
    """h / (h + 1), where h is half of expm1(2|x|)."""
    fn = x.fn
    magnitude = fn.intrinsic("fabs", x)
    magnitude = fn.select(magnitude > 20, 20, magnitude)
    # Errors in a large h cancel in the quotient, so ln 2 needs only one part.
    h = _moderate_expm1(magnitude, [math.log(2)], rate=2)
    return fn.intrinsic("copysign", h / (h + 1), x)


def log(x: Reg) -> Reg:
    fn, form = x.fn, FORMATS[x.dtype]
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = fn.select(subnormal, x * 2.0**form.fraction_bits, x).bits(form.integer)
    # x = 2^n m, with m between the square roots of 1/2 and 2.
    n = (bits - int(np.array(0.5**0.5, x.dtype).view(form.integer))) >> form.fraction_bits
    f = (bits - (n << form.fraction_bits)).bits(x.dtype) - 1
    n = fn.select(subnormal, n - form.fraction_bits, n).convert("sitofp", x.dtype)
    # log(1 + f) = 2 atanh(s), whose first term 2s is f - sf.
    s = f / (f + 2)
    rest = s * s * _horner(s * s, [2 / (2 * k + 1) for k in range(1, form.log_terms)])
    y = n * form.ln2[0] + (f + (n * form.ln2[1] + s * (rest - f)))
    y = fn.select(x < math.inf, y, x)
    return fn.select(x <= 0, fn.select(x < 0, fn.constant(math.nan, x.dtype), -math.inf), y)


def log1p(x: Reg) -> Reg:
    """log(1 + x), corrected for what rounding the sum lost. The correction is NaN at -1 and inf."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + x.fn.select(lost.equals(lost), lost, 0)


def _range_reduce(x: Reg, ln2: Sequence[float], rate: int = 1, bias: int = 0) -> tuple[Reg, Reg]:
    """x = n ln 2 / rate + r, for the least r. Returns n + bias, placed as an exponent, and r."""
    form = FORMATS[x.dtype]
    # Adding this leaves the nearest integer in the low bits.
    rounder = 1.5 * 2.0**form.fraction_bits + bias
    shifted = x * (rate / math.log(2)) + rounder
    n, r = shifted - rounder, x
    for part in ln2:
        r = r - n * (part / rate)
    return shifted.bits(form.integer) << form.fraction_bits, r


def _moderate_expm1(x: Reg, ln2: Sequence[float], rate: int = 1) -> Reg:
    """expm1(rate × x) / rate, with ln 2 in as many parts as the caller needs."""
    form = FORMATS[x.dtype]
    power, r = _range_reduce(x, ln2, rate, form.bias)
    series = [rate ** (k - 1) / math.factorial(k) for k in range(2, form.exp_terms + 1)]
    scale = power.bits(x.dtype)
    return scale * (r + r * r * _horner(r, series)) + (scale * (1 / rate) - 1 / rate)


def _exp_bounds(dtype: str) -> tuple[float, float]:
    """exp is a finite, normal number above the first and up to the second."""
    info = np.finfo(dtype)
    top = np.array(math.log(info.max), dtype)
    if float(top) > math.log(info.max):  # it was rounded up
        top = np.nextafter(top, 0)
    return math.log(info.smallest_normal), float(top)


def _horner(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.fn.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
