"""The loss, optimizer, penalty and metrics of a model, checked against each other."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from nnx.errors import InputError
from nnx.layers.activations import Sigmoid, Softmax
from nnx.layers.base import Layer
from nnx.layers.containers import Sequential, Shared
from nnx.losses.base import Loss, LossFunction
from nnx.losses.metrics import FOR_CLASSES, Metric, find_metric
from nnx.optim.base import Optimizer
from nnx.optim.penalties import L2
from nnx.validate import check_kind


@dataclass(frozen=True)
class Recipe:
    """Everything but the layers that decides the code of a step."""

    loss: Loss
    optimizer: Optimizer | None
    penalty: L2 | None
    given_metrics: tuple[Any, ...] | None
    metrics: tuple[Metric, ...]
    """Tracked during training, where each costs time."""
    test_metrics: tuple[Metric, ...]
    frozen: tuple[str, ...] = ()
    group: Hashable | None = None
    """The processes that share each batch."""
    trains_added_losses: bool = True
    """False only in checks, which ask what the layers could learn without them."""


def read_recipe(loss: Any, optimizer: Any, penalty: Any, metrics: Any) -> Recipe:
    """From the arguments of `Model`. Only inference is possible without a loss."""
    check_kind("loss", loss, Loss, "CrossEntropy()")
    check_kind("optimizer", optimizer, Optimizer, "Adam()")
    check_kind("penalty", penalty, L2, "L2(1e-4)")
    if metrics is None:
        return Recipe(
            loss, optimizer, penalty, None, (), _read_metrics(loss.metrics if loss else (), loss)
        )
    given = tuple(metrics) if isinstance(metrics, list | tuple) else (metrics,)
    tracked = _read_metrics(given, loss)
    return Recipe(loss, optimizer, penalty, given, tracked, tracked)


def _read_metrics(given: Sequence[Any], loss: Loss | None) -> tuple[Metric, ...]:
    metrics = tuple(map(find_metric, given))
    names = [metric.name for metric in metrics]
    if len({"loss", *names}) <= len(names):
        raise InputError(f"metrics: got the names {names}; give each its own, and none 'loss'")
    if isinstance(loss, LossFunction) and ("accuracy" in given or "auc" in given):
        raise InputError(
            "metrics: a function as the loss does not say which class an output predicts; "
            "give the metric as a function too, or subclass nnx.Loss and write predict"
        )
    if loss is not None and loss.metrics:
        classifies = "accuracy" in loss.metrics
        for name in given:
            if isinstance(name, str) and (name in FOR_CLASSES) != classifies:
                raise InputError(
                    f"metrics: {name!r} does not suit {type(loss).__name__}; "
                    f"use {list(loss.metrics)} or a function (xp, output, target)"
                )
    return metrics


def check_logits(loss: Loss | None, squashed_by: str | None) -> None:
    """A loss that takes logits would squash probabilities a second time, and barely learn."""
    if squashed_by and loss is not None and loss.takes_logits:
        raise InputError(
            f"{squashed_by}: {type(loss).__name__} takes logits, not probabilities; "
            "remove that layer, and call predict_proba for probabilities"
        )


def last_if_squashing(layers: Sequence[Layer], path: str = "layers") -> str | None:
    """What `Structure.squashed_by` will say, if that is plain before the input's shape is known."""
    if not layers:
        return None
    last, path = layers[-1], f"{path}.{len(layers) - 1}"
    last = last.layer if isinstance(last, Shared) else last
    if isinstance(last, Sequential):
        return last_if_squashing(last.layers, path)
    return f"{path} ({type(last).__name__})" if isinstance(last, Softmax | Sigmoid) else None
