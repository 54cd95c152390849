"""Special functions that the Array API lacks, made of operations that vectorise."""

import math
from collections.abc import Sequence

from nnx.arrays import Array, Namespace
from nnx.kernels.slopes import with_slopes

# The normal tail is Φ(-a) = exp(-a²/2) t P(t), with t = 4 / (4 + a) and P smooth on (0, 1].
# These are least-squares fits of P in relative error, at Chebyshev points up to where exp
# underflows (a = 14.5 and 39). They are off by 7e-8 and 3e-16.
# fmt: off
TAIL_FLOAT32 = (
    0.09979497405, 0.09855485178, 0.1035068105, 0.03375163351, 0.2000732675, -0.2036787159,
    0.2945539403, -0.1521726193, 0.0256158316,
)
TAIL_FLOAT64 = (
    0.09973557009868617, 0.09973557018742174, 0.09350209527493003, 0.08103515944002114,
    0.06350375897440529, 0.04323824817081765, 0.023480562548661224, 0.0065134158387791605,
    0.0009963695840180663, -0.025247801901635548, 0.06132559864237404, -0.18572084915883552,
    0.4083504453944124, -0.6931997420064239, 0.9245562148130876, -0.9264394804038923,
    0.6710798957968266, -0.340006965048289, 0.11460315852715804, -0.02317714945843105,
    0.002135924685908274,
)
# fmt: on


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """c[0] + c[1] x + c[2] x² + ..., by Horner's rule."""
    total: Array = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _bell(xp: Namespace, x: Array) -> Array:
    return xp.exp(-0.5 * x * x)


def normal_pdf(xp: Namespace, x: Array) -> Array:
    """φ(x), the density of the standard normal distribution."""
    return _bell(xp, x) * (1 / math.sqrt(2 * math.pi))


@with_slopes(lambda xp, y, x: normal_pdf(xp, x))
def normal_cdf(xp: Namespace, x: Array) -> Array:
    """Φ(x). Unlike (1 + erf(x / √2)) / 2, it keeps its relative accuracy far below zero."""
    t = 4 / (4 + xp.abs(x))
    coefficients = TAIL_FLOAT64 if xp.finfo(x.dtype).bits == 64 else TAIL_FLOAT32
    tail = _bell(xp, x) * t * polynomial(t, coefficients)
    return xp.where(x < 0, tail, 1 - tail)
