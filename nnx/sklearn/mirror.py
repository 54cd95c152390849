"""Keeps a `Model` in step with an estimator, whose `coefs_` and settings users may change."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnx.checkpoint.state import ModelState
from nnx.model import Model, from_state, state_of

Weights = Sequence[np.ndarray]
"""`coefs_`, then `intercepts_`."""


def paths(weights: Weights) -> list[str]:
    """Dense layers alternate with their activations."""
    return [f"{2 * i}.{name}" for name in ("weight", "bias") for i in range(len(weights) // 2)]


def by_path(weights: Weights) -> dict[str, np.ndarray]:
    return dict(zip(paths(weights), weights, strict=True))


class Mirror:
    """Makes its model when first asked, so an estimator unpickles with no device at hand."""

    def __init__(
        self, state: ModelState | None = None, weights: Weights = (), edited: bool = False
    ) -> None:
        self._model: Model | None = None
        self._state = state
        self._made_from: tuple[dict[str, Any], ...] = ()
        self._weights = weights
        """Copies of what the model holds."""
        self._edited = edited
        """Whether the user has changed the weights since the model last trained."""
        self._lock = threading.Lock()

    def trained_to(self, weights: Weights) -> bool:
        return not self._edited and self._holds(weights)

    def _holds(self, weights: Weights) -> bool:
        same_count = len(weights) == len(self._weights)
        return same_count and all(map(np.array_equal, weights, self._weights))

    def model(self, settings: dict[str, Any], where: dict[str, Any], weights: Weights) -> Model:
        """The model with these `Model` keywords and weights. It keeps the optimizer's moments."""
        with self._lock:
            self._edited = not self.trained_to(weights)
            if self._model is None or self._made_from != (settings, where):
                self._model = self._remade(settings, where, weights)
                self._state, self._made_from, self._weights = None, (settings, where), ()
            if not self._holds(weights):
                self._model.set_weights(by_path(weights))
                self._weights = [np.array(x) for x in weights]
            return self._model

    def _remade(self, settings: dict[str, Any], where: dict[str, Any], weights: Weights) -> Model:
        old = self._export()
        layout = [np.shape(x) for x in weights], settings["dtype"]
        if old is None or layout != ([x.shape for x in self._weights], old.settings["dtype"]):
            return Model(**settings, **where)
        kept = {"optimizer": old.settings["optimizer"]}
        model = from_state(old._replace(settings=old.settings | settings | kept), **where)
        model.optimizer = settings["optimizer"]
        return model

    def download(self) -> list[np.ndarray]:
        """The model's weights, after it has trained."""
        assert self._model is not None
        by_name = self._model.get_weights()
        self._weights = [by_name[path] for path in paths(self._weights)]
        self._edited = False
        return [x.copy() for x in self._weights]

    def _export(self) -> ModelState | None:
        return self._state if self._model is None else state_of(self._model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._export(), self._weights, self._edited)
