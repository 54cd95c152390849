"""What the two estimators share: settings, first weights, validation and the way to a `Model`."""

import copy
import itertools
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import neural_network
from sklearn.base import BaseEstimator, _fit_context
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, _safe_indexing, check_random_state, column_or_1d, indexable
from sklearn.utils._param_validation import Interval, Options, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

import nnx
from nnx.data.convert import is_sparse
from nnx.data.feed import STREAM_BYTES
from nnx.data.reader import Field
from nnx.errors import InputError
from nnx.sklearn.mirror import Mirror, by_path
from nnx.sklearn.rules import RowLoss, ScikitAdam, ScikitSGD
from nnx.sklearn.solvers import Progress, Rows, Solvers

ACTIVATIONS = {
    "identity": nnx.Sequential([]),
    "logistic": nnx.Sigmoid(),
    "tanh": nnx.Tanh(),
    "relu": nnx.ReLU(),
    "leaky_relu": nnx.LeakyReLU(),
    "gelu": nnx.GELU(),
    "silu": nnx.SiLU(),
    "softplus": nnx.Softplus(),
}

Given = tuple[Any, Any, Any]
"""`X`, `y` and `sample_weight` as the user holds them."""


@dataclass(eq=False, repr=False, kw_only=True)
class BaseMLP(Solvers, BaseEstimator, ABC):
    """`coefs_` and `intercepts_` are the truth, as in scikit-learn, and a `Model` mirrors them."""

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: float = 0.0
    scoring: Any = None
    backend: Any = "numpy"
    dtype: Any = None
    compile: bool = True

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **neural_network.MLPClassifier._parameter_constraints,
        "activation": [StrOptions(set(ACTIVATIONS)), nnx.Layer],
        "dropout": [Interval(Real, 0, 1, closed="left")],
        "scoring": [StrOptions({"loss", *get_scorer_names()}), callable, None],
        "backend": "no_validation",
        "dtype": [
            StrOptions({"float32", "float64"}),
            Options(type, {np.float32, np.float64}),
            None,
        ],
        "compile": ["boolean"],
    }

    @abstractmethod
    def _encode(self, y: np.ndarray, weights: Any, first: bool, classes: Any) -> tuple[Any, Any]:
        """Targets as the loss takes them, and their weights. `first` fixes what the outputs are.

        With `classes`, `y` may hold only some of them.
        """

    @abstractmethod
    def _loss(self) -> nnx.Loss: ...

    @abstractmethod
    def _score_outputs(self, outputs: np.ndarray, rows: Rows) -> float:
        """What `score` would say, from the raw outputs."""

    def _labels(self) -> list[Any] | None:
        return None

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return None

    @_fit_context(prefer_skip_nested_validation=True)
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train on `X` and `y`: afresh, or with `warm_start` from where the last call ended.

        With `early_stopping=True`, `X_val` and `y_val` take the place of the rows that
        `validation_fraction` would hold out.
        """
        validation = (X_val, y_val, sample_weight_val)
        if all(part is None for part in validation):
            return self._fit((X, y, sample_weight))
        if X_val is None or y_val is None or not self.early_stopping or self.solver == "lbfgs":
            raise InputError(
                "fit: X_val and y_val go together, and serve only to stop early; "
                "pass both, with early_stopping=True and solver='adam' or 'sgd'"
            )
        return self._fit((X, y, sample_weight), validation)

    def _has_epochs(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'")
        return True

    def _fit(
        self,
        given: Given,
        validation: Given | None = None,
        incremental: bool = False,
        classes: Any = None,
    ) -> Self:
        if incremental and self.early_stopping:
            raise InputError("partial_fit does not support early_stopping=True; call fit")
        if self.dropout and self.solver == "lbfgs":
            raise InputError("dropout: L-BFGS needs a loss with no noise; use solver='adam'")
        hidden = np.atleast_1d(self.hidden_layer_sizes)
        if hidden.ndim > 1 or (hidden.size and (hidden.dtype.kind not in "iu" or hidden.min() < 1)):
            raise InputError(f"hidden_layer_sizes must be > 0 and whole, got {hidden.tolist()}")
        first = not hasattr(self, "coefs_") or not (self.warm_start or incremental)
        if not first and hidden.tolist() != [len(b) for b in self.intercepts_[:-1]]:
            raise InputError(
                "hidden_layer_sizes: differ from those of the weights that training would go on "
                "from; change them back, or call fit with warm_start=False"
            )
        before = dict(vars(self))
        try:
            rows = self._read(given, first, classes)
            if first:
                self._start([rows.x.shape[1], *hidden.tolist(), self.n_outputs_], rows.x.dtype)
            self._adopt_weights()
            self._resume(incremental)
            model, score = self._model(), None
            if self.early_stopping and self.solver != "lbfgs":
                rows, score = self._hold_out(model, rows, given, validation)
        except BaseException:  # a refused call leaves a fitted estimator as it was
            self.__dict__ = before
            raise
        if self.solver == "lbfgs":
            self._fit_lbfgs(model, rows)
        else:
            self._fit_epochs(model, rows, score, incremental)
        return self

    def _read(self, given: Given, first: bool = False, classes: Any = None) -> Rows:
        x, y, weights = given
        dtype = self.dtype or ([np.float64, np.float32] if first else self._dtype)
        x, y = validate_data(
            self, x, y, reset=first, accept_sparse="csr", multi_output=True, dtype=dtype
        )
        y = y.toarray() if hasattr(y, "toarray") else y
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        if weights is not None:
            weights = _check_sample_weight(weights, x, ensure_non_negative=True)
        return Rows(x, *self._encode(y, weights, first, classes), weights)

    def _start(self, units: list[int], dtype: np.dtype) -> None:
        """Draw weights in scikit-learn's order, so that `random_state` means the same."""
        random = check_random_state(self.random_state)
        self.coefs_, self.intercepts_ = [], []
        for shape in itertools.pairwise(units):
            limit = np.sqrt((2 if self.activation == "logistic" else 6) / sum(shape))
            self.coefs_.append(random.uniform(-limit, limit, shape).astype(dtype))
            self.intercepts_.append(random.uniform(-limit, limit, shape[1]).astype(dtype))
        self.n_layers_, self.n_iter_, self.t_ = len(units), 0, 0
        self._start_from_weights(random)
        for name in ("loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"):
            self.__dict__.pop(name, None)

    def _start_from_weights(self, random: np.random.RandomState) -> None:
        self._seed = zlib.crc32(np.asarray(self.coefs_[-1], "float32").tobytes())  # for dropout
        self._mirror, self._progress = Mirror(), Progress(random)

    def _adopt_weights(self) -> None:
        """The fitted attributes may have been assigned, with no call of `fit`."""
        if not hasattr(self, "_mirror"):
            self._start_from_weights(check_random_state(self.random_state))
            self.t_ = getattr(self, "t_", 0)

    def _resume(self, incremental: bool) -> None:
        """Make the records that this call adds to, unless an earlier call has."""
        if not incremental and not self._mirror.trained_to(self._weights):
            self._mirror = Mirror()  # moments belong to the weights that they were gathered at
        if self.solver == "lbfgs":
            return
        if self._progress.has_stopped and not incremental:  # or this fit would end after an epoch
            self._progress = self._progress.with_new_patience()
            self.best_loss_ = None
        if not hasattr(self, "loss_curve_"):
            self.loss_curve_ = []
            self.best_loss_ = None
            self.validation_scores_ = None
            self.best_validation_score_ = None
        if self.early_stopping and self.validation_scores_ is None:
            self.validation_scores_, self.best_validation_score_ = [], -np.inf

    def _hold_out(
        self, model: nnx.Model, rows: Rows, given: Given, validation: Given | None
    ) -> tuple[Rows, Callable[[], float]]:
        """The rows to train on, and a function that scores the model on the others."""
        if validation is not None:
            held, (x, y, _) = self._read(validation, classes=vars(self).get("classes_")), validation
        else:
            kept, out = self._split(rows)
            rows, held = rows.take(kept), rows.take(out)
        if len(held.y) < 2:
            raise InputError(
                f"The validation set is too small: early stopping needs 2 rows, and has "
                f"{len(held.y)}; give more data, or raise validation_fraction"
            )
        if is_sparse(held.x) and 8 * math.prod(held.x.shape) <= STREAM_BYTES:
            held = held._replace(x=held.x.toarray())  # once, rather than in every epoch
        if self.scoring is None:
            return rows, lambda: self._score_outputs(model(held.x), held)
        if self.scoring == "loss":
            return rows, lambda: -model.evaluate(held.x, held.y, held.weights)["loss"]
        if validation is None:  # a scorer calls `predict`, which wants the user's own columns
            x, y = (_safe_indexing(part, out) for part in indexable(*given[:2]))
        scorer = check_scoring(self, self.scoring)
        options = {} if held.weights is None else {"sample_weight": held.weights}

        def score() -> float:
            self._weights = self._mirror.download()
            return float(scorer(self, x, y, **options))

        return rows, score

    def _split(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """A warm start holds out the same rows, since it has been trained on the others."""
        progress, random = self._progress, copy.deepcopy(self._progress.before_split)
        if random is None:
            random, progress.before_split = progress.random, copy.deepcopy(progress.random)
        return train_test_split(
            np.arange(len(rows.y)),
            test_size=self.validation_fraction,
            random_state=random,
            stratify=self._strata(rows.y),
        )

    @property
    def _dtype(self) -> str:
        """The dtype that is asked for, or else that of the weights."""
        single = np.asarray(self.coefs_[0]).dtype == np.float32
        return np.dtype(self.dtype or ("float32" if single else "float64")).name

    def _architecture(self) -> dict[str, Any]:
        between: Any = ACTIVATIONS.get(self.activation, self.activation)
        between = [between, nnx.Dropout(self.dropout)] if self.dropout else between
        layers = [x for b in self.intercepts_ for x in (nnx.Dense(len(b), init="zeros"), between)]
        return {"layers": layers[:-1], "dtype": self._dtype, "input_shape": len(self.coefs_[0])}

    def _model(self) -> nnx.Model:
        """The rate and `alpha` are run-time values, so clones that differ in them share code."""
        self._adopt_weights()
        optimizer: nnx.Optimizer
        if self.solver == "adam":
            optimizer = ScikitAdam(beta1=self.beta_1, beta2=self.beta_2, eps=self.epsilon)
        else:
            optimizer = ScikitSGD(momentum=float(self.momentum), nesterov=self.nesterovs_momentum)
        settings = self._architecture() | {
            "loss": RowLoss(self._loss()),
            "optimizer": optimizer,
            "penalty": None if self.solver == "lbfgs" else nnx.L2(self.alpha, per_row=True),
            "seed": self._seed,
        }
        where = {"backend": self.backend, "compile": self.compile}
        return self._mirror.model(settings, where, self._weights)

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self, "coefs_")
        return self._model()(validate_data(self, x, accept_sparse="csr", reset=False))

    def to_model(self) -> nnx.Model:
        """A copy of the network as an `nnx.Model`, for `predictor`, `jacobian`, ONNX or `save`."""
        check_is_fitted(self, "coefs_")
        where = {"backend": self.backend, "compile": self.compile}
        model = nnx.Model(
            **self._architecture(), loss=self._loss(), classes=self._labels(), **where
        )
        model.set_weights(by_path(self._weights))
        columns = tuple(getattr(self, "feature_names_in_", ())) or None
        targets = Field(classes=model.classes, flat=self.n_outputs_ == 1)
        model.reader.schema = {"x": Field(columns), "y": targets}
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
