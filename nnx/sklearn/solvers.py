"""scikit-learn's two ways to train: epochs with its stopping rules, and SciPy's L-BFGS."""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from nnx.data.feed import STREAM_BYTES
from nnx.errors import DivergenceError
from nnx.model import Model
from nnx.sklearn.mirror import Mirror, by_path, paths

LOWEST_RATE = 1e-6
"""Where the adaptive schedule gives up."""


class SolverDivergenceError(DivergenceError, ValueError):
    """Also a ValueError, which is what scikit-learn's MLPs raise."""


def _divergence(where: str) -> SolverDivergenceError:
    return SolverDivergenceError(
        f"training diverged {where}, with a non-finite loss or non-finite parameter weights; "
        "scale the inputs and targets, as StandardScaler does, or lower learning_rate_init"
    )


class Rows(NamedTuple):
    """Checked data, with `y` as the loss takes it."""

    x: Any
    y: np.ndarray
    weights: np.ndarray | None
    """The sample weights times the class weights."""
    sample_weights: np.ndarray | None

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(*(None if part is None else part[rows] for part in self))  # type: ignore[arg-type]


@dataclass
class Progress:
    """What a later call goes on from, so that several short fits equal one long one."""

    random: np.random.RandomState
    order: np.ndarray | None = None
    """Each epoch shuffles the order of the one before."""
    before_split: np.random.RandomState | None = None
    """`random` as it was when it first chose the held-out rows."""
    stalled: int = 0
    """Epochs in a row with no improvement."""
    cuts: int = 0
    """How often the adaptive schedule has lowered the rate."""
    has_stopped: bool = False

    def with_new_patience(self) -> "Progress":
        return Progress(self.random, self.order, self.before_split)

    def shuffled(self, count: int) -> np.ndarray:
        fresh = self.order is None or len(self.order) != count
        moves = self.random.permutation(count)
        self.order = moves if fresh else self.order[moves]  # type: ignore[index]
        return self.order


class Solvers:
    """The training methods of `BaseMLP`, which has these settings and fitted attributes."""

    solver: str
    alpha: float
    batch_size: int | str
    learning_rate: str
    learning_rate_init: float
    power_t: float
    max_iter: int
    max_fun: int
    shuffle: bool
    tol: float
    verbose: bool
    warm_start: bool
    n_iter_no_change: float

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    t_: int
    loss_curve_: list[float]
    best_loss_: float | None
    validation_scores_: list[float] | None
    best_validation_score_: float | None
    _mirror: Mirror
    _progress: Progress

    @property
    def _weights(self) -> list[np.ndarray]:
        return [*self.coefs_, *self.intercepts_]

    @_weights.setter
    def _weights(self, weights: list[np.ndarray]) -> None:
        self.coefs_, self.intercepts_ = weights[: len(weights) // 2], weights[len(weights) // 2 :]

    def _rate(self) -> float:
        rate = float(self.learning_rate_init)
        if self.solver == "sgd" and self.learning_rate == "invscaling":
            return rate / (self.t_ + 1) ** self.power_t
        return rate / 5**self._progress.cuts if self._adapts() else rate

    def _adapts(self) -> bool:
        return self.solver == "sgd" and self.learning_rate == "adaptive"

    def _rows_per_batch(self, count: int) -> int:
        if self.batch_size == "auto":
            return min(200, count)
        if int(self.batch_size) > count:
            warnings.warn(
                f"batch_size={self.batch_size} is clipped to the {count} rows", stacklevel=2
            )
        return min(int(self.batch_size), count)

    def _fit_epochs(
        self, model: Model, rows: Rows, score: Callable[[], float] | None, incremental: bool
    ) -> None:
        """Train with SGD or Adam. With `score`, stop by that, and end on the best weights."""
        progress, count = self._progress, len(rows.y)
        say = print if self.verbose else lambda text: None
        size = self._rows_per_batch(count)
        weights = {"sample_weight": rows.weights, "divisors": _divisors(rows)}
        trainer = model.trainer(rows.x, rows.y, batch_size=size, **weights)
        self.n_iter_, best = 0, None
        if score and self.validation_scores_:  # a warm start: the old best may be of other rows
            self.best_validation_score_, best = np.fmax(score(), -np.inf), self._mirror.download()
        try:
            for _ in range(1 if incremental else self.max_iter):
                if model.lr != self._rate():
                    model.lr = self._rate()
                order = progress.shuffled(count) if self.shuffle else np.arange(count)
                self.loss_ = trainer.epoch(order)["loss"]
                self.loss_curve_.append(self.loss_)
                self.n_iter_, self.t_ = self.n_iter_ + 1, self.t_ + count
                say(f"Iteration {self.n_iter_}, loss = {self.loss_:.8f}")
                if score:
                    improved, is_best = self._record_score(score(), say)
                    best = self._mirror.download() if is_best else best
                else:
                    improved = self._record_loss()
                progress.stalled = 0 if improved else progress.stalled + 1
                if progress.stalled <= self.n_iter_no_change:
                    continue
                stall = f"No gain above tol={self.tol:g} in {progress.stalled} epochs"
                if not self._adapts() or self._rate() <= LOWEST_RATE:
                    say(f"{stall}; stopping.")
                    progress.has_stopped = True
                    return
                progress.stalled, progress.cuts = 0, progress.cuts + 1
                say(f"{stall}; the learning rate is now {self._rate():g}.")
            if not incremental:
                _warn_unconverged(f"Maximum iterations ({self.max_iter}) reached")
        except DivergenceError:
            raise _divergence(f"at epoch {self.n_iter_ + 1}") from None
        finally:
            last = self._mirror.download()
            self._weights = best or last
            if not (incremental or self.warm_start):
                progress.order = None  # or the estimator's pickle would grow with the data

    def _record_loss(self) -> bool:
        """Returns whether the loss improved by at least `tol`."""
        best = np.inf if self.best_loss_ is None else self.best_loss_
        self.best_loss_ = min(best, self.loss_)
        return self.loss_ <= best - self.tol

    def _record_score(self, score: float, say: Callable[[str], None]) -> tuple[bool, bool]:
        """Whether the score improved by `tol`, and whether it is the best. NaN is neither."""
        assert self.validation_scores_ is not None and self.best_validation_score_ is not None
        say(f"Validation score: {score:f}")
        self.validation_scores_.append(score)
        best = self.best_validation_score_
        self.best_validation_score_ = score if score > best else best
        return score >= best + self.tol, score > best

    def _fit_lbfgs(self, model: Model, rows: Rows) -> None:
        """Minimise the loss of all rows. They go through in parts, which bounds the memory."""
        start, count = self._weights, len(rows.y)
        size = max(STREAM_BYTES // (8 * max(x.shape[0] for x in start)), 1)
        parts = [rows.take(slice(first, first + size)) for first in range(0, count, size)]
        masses = [len(part.y) if part.weights is None else part.weights.sum() for part in parts]
        edges = list(itertools.pairwise(itertools.accumulate((x.size for x in start), initial=0)))
        coefs = slice(edges[len(start) // 2][0])

        def unpack(flat: np.ndarray) -> list[np.ndarray]:
            pieces = zip(edges, start, strict=True)
            return [flat[a:b].reshape(x.shape).astype(x.dtype) for (a, b), x in pieces]

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            if not np.isfinite(flat).all():
                raise _divergence("in L-BFGS")
            model.set_weights(by_path(unpack(flat)))
            total, gradient = 0.5 * self.alpha * (flat[coefs] @ flat[coefs]), np.zeros_like(flat)
            gradient[coefs] = self.alpha * flat[coefs]
            for part, mass in zip(parts, masses, strict=True):
                loss, grads = model.gradients(part.x, part.y, part.weights)
                total += mass * loss
                gradient += mass * np.concatenate([grads[path].ravel() for path in paths(start)])
            return total / sum(masses), gradient / sum(masses)

        def report(intermediate_result: Any) -> None:
            print(f"Iteration {next(iterations)}, loss = {intermediate_result.fun:.8f}")

        iterations = itertools.count(1)
        try:
            result = minimize(
                objective,
                np.concatenate([x.ravel() for x in start], dtype=np.float64),
                method="L-BFGS-B",
                jac=True,
                callback=report if self.verbose else None,
                options={"maxfun": self.max_fun, "maxiter": self.max_iter, "gtol": self.tol},
            )
        finally:
            self._mirror.download()  # the model holds the last point tried, not `coefs_`
        if not np.isfinite(result.fun):
            raise _divergence("in L-BFGS")
        self._weights = unpack(result.x)
        self.n_iter_, self.loss_ = min(result.nit, self.max_iter), result.fun
        if result.status != 0:
            _warn_unconverged(f"lbfgs failed to converge ({result.message})")


def _divisors(rows: Rows) -> np.ndarray | None:
    """scikit-learn divides each batch by its own sample weights. Class weights go by their mean."""
    if rows.weights is None or rows.sample_weights is None:
        return None
    return rows.sample_weights * (rows.weights.sum() / (rows.sample_weights.sum() or 1.0))


def _warn_unconverged(why: str) -> None:
    remedy = "the model may still improve, so raise max_iter or scale the data"
    warnings.warn(f"{why}; {remedy}", ConvergenceWarning, stacklevel=3)
