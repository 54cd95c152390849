"""The scores of each epoch of one call of `fit`."""

import functools
import math
import os
from collections.abc import Mapping
from typing import Any


class History(dict[str, list[float]]):
    """Maps `"loss"`, `"val_loss"` and the metrics to lists with a value for each epoch."""

    def __init__(self, first_epoch: int = 1) -> None:
        self.first_epoch = first_epoch
        self._recorded: list[int] = []

    @property
    def epochs(self) -> range:
        """The numbers of the epochs, counted from the model's first."""
        return range(self.first_epoch, self.first_epoch + len(self.get("loss", ())))

    def record(self, epoch: int, scores: Mapping[str, float]) -> None:
        # Doing so again for the latest epoch replaces its scores. One that it lacks is NaN.
        recorded = self._recorded
        if not recorded or recorded[-1] != epoch:
            recorded.append(epoch)
        earlier = len(recorded) - 1
        for name in scores:
            if name not in self:
                self[name] = [math.nan] * earlier
        for name, values in self.items():
            values[earlier:] = (scores.get(name, math.nan),)

    def forget_after(self, epoch: int) -> None:
        self._recorded = [number for number in self._recorded if number <= epoch]
        for values in self.values():
            del values[len(self._recorded) :]

    def plot(self, path: str | os.PathLike[str] | None = None, *, figure: Any = None) -> Any:
        """Draw training against validation curves, a panel for each score; return the figure.

        With `path`, the picture is saved and no window opens. Needs matplotlib.
        """
        try:
            from matplotlib import pyplot
            from matplotlib.figure import Figure
        except ImportError as error:
            error.add_note("history.plot() needs matplotlib: pip install 'nnx-array[plot]'")
            raise
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self)) or ["loss"]
        if figure is None:
            make = pyplot.figure if path is None else Figure
            figure = make(figsize=(4 * len(names), 3), layout="constrained")
            if path is None:
                # A notebook draws the open figures after a cell, and also the cell's value.
                figure._repr_mimebundle_ = functools.partial(_close, figure)
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            for key, label, color in (
                (name, "training", "C0"),
                (f"val_{name}", "validation", "C1"),
            ):
                if key in self:
                    marker = "." if len(self.epochs) < 30 else None
                    axes.plot(self.epochs, self[key], label=label, color=color, marker=marker)
                    axes.legend()
            axes.set(xlabel="epoch", ylabel=name)
            axes.locator_params(axis="x", integer=True)
        if path is not None:
            figure.savefig(path)
        return figure


def _close(figure: Any, **options: Any) -> None:
    from matplotlib import pyplot

    pyplot.close(figure)
