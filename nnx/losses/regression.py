"""Losses whose outputs are values."""

from dataclasses import dataclass

import numpy as np

from nnx.arrays import Array, Namespace, Shape
from nnx.errors import InputError
from nnx.kernels import likelihoods
from nnx.kernels import losses as kernels
from nnx.losses.base import Loss, aligned
from nnx.validate import check_number, refuse


@dataclass(frozen=True)
class MeanSquaredError(Loss):
    """The mean of `(output - target)²` over rows and outputs."""

    metrics = ("mae", "rmse", "r2")

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        return kernels.squared_error(xp, output, target)


@dataclass(frozen=True)
class MeanAbsoluteError(Loss):
    """The mean of `|output - target|`, which fits the median and shrugs off outliers."""

    metrics = MeanSquaredError.metrics

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        return kernels.absolute_error(xp, output, target)


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error within `delta` of the target, and linear beyond."""

    delta: float = 1.0

    metrics = MeanSquaredError.metrics

    def __post_init__(self) -> None:
        check_number(self, "delta", "(0, inf)")

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        return kernels.huber(xp, output, target, self.delta)


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, which makes the output the quantile `q` of the target.

    With several, as in `Quantile((0.1, 0.5, 0.9))`, the model has one output for each, and one
    target for them all.
    """

    q: float | tuple[float, ...] = 0.5

    def __post_init__(self) -> None:
        q = np.asarray(self.q)
        if q.dtype.kind != "f" or q.ndim > 1 or not q.size or not np.all((q > 0) & (q < 1)):
            raise refuse(self, "q", "a number between 0 and 1, or a list of them")
        object.__setattr__(self, "q", tuple(q.tolist()) if q.ndim else q.item())

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        q = xp.asarray(self.q, dtype=output.dtype, device=output.device)
        return kernels.pinball(xp, output, target, q)

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        if not isinstance(self.q, tuple):
            return aligned(y, shape)
        if shape[-1] != len(self.q):
            raise InputError(
                f"Quantile: expected one output for each of {self.q}, got shape {shape}; "
                f"end the model with Dense({len(self.q)})"
            )
        return aligned(y, (*shape[:-1], 1))


@dataclass(frozen=True)
class Gaussian(Loss):
    """The negative log-likelihood of normal targets, whose spread the model learns too.

    For n targets the model has 2n outputs: the n means, then the logarithms of the n standard
    deviations. The loss is the mean over the targets, and `predict` gives the means.
    """

    metrics = MeanSquaredError.metrics
    is_density = True

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        count = output.shape[-1] // 2
        mean, log_std = output[..., :count], output[..., count:]
        values, dmean, dlog_std = likelihoods.gaussian(xp, mean, log_std, target)
        return xp.mean(values, axis=-1), xp.concat([dmean, dlog_std], axis=-1) / count

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        means = (*shape[:-1], shape[-1] // 2)
        if len(shape) < 2 or shape[-1] % 2 or means not in (y.shape, (*y.shape, 1)):
            raise InputError(
                f"Gaussian: expected a mean and a log deviation for each target, got outputs "
                f"{shape} for y {y.shape}; give the last layer two units for each column of y"
            )
        return aligned(y, means)

    def predict(self, xp: Namespace, output: Array) -> Array:
        return output[..., : output.shape[-1] // 2]


@dataclass(frozen=True)
class Poisson(Loss):
    """For counts. Each output is the logarithm of a mean count, which `predict` gives.

    The loss is half the Poisson deviance: the negative log-likelihood, less that of a perfect fit.
    """

    metrics = MeanSquaredError.metrics

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        return likelihoods.poisson(xp, output, target)

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        if y.min() < 0:
            raise InputError(
                f"y: a Poisson loss fits counts, which are not negative; got {y.min()}"
            )
        return aligned(y, shape)

    def predict(self, xp: Namespace, output: Array) -> Array:
        return xp.exp(output)
