"""One description of a network, from which every contender builds its own version."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Layer = tuple[Any, ...]
"""The name of an nnx layer, then its positional arguments."""
Weights = list[dict[str, np.ndarray]]
"""Each layer's parameters, in nnx's names and layout."""


class Footprint(NamedTuple):
    """What a layer makes of one row."""

    output: Shape
    params: dict[str, Shape]
    multiplies: int = 0
    """The multiply-adds in its forward matrix products."""


@dataclass(frozen=True)
class Network:
    label: str
    input_shape: Shape
    layers: tuple[Layer, ...]
    regression: bool = False
    """Whether the loss is mean squared error rather than cross-entropy."""

    @property
    def symbols(self) -> int:
        """The size of the vocabulary, or 0 if the inputs are real numbers."""
        return self.layers[0][1] if self.layers[0][0] == "Embedding" else 0

    @property
    def outputs(self) -> int:
        return self.layers[-1][1]

    @property
    def plain(self) -> bool:
        """Whether it has only Dense layers and activations, as scikit-learn's MLPs do."""
        return all(kind in ("Dense", "ReLU", "Tanh") for kind, *_ in self.layers)

    def footprints(self) -> Iterator[Footprint]:
        shape = self.input_shape
        for layer in self.layers:
            footprint = _footprint(layer, shape)
            shape = footprint.output
            yield footprint

    def training_flops(self) -> int:
        """Operations in the products of one row's forward and backward pass."""
        first, *rest = (footprint.multiplies for footprint in self.footprints())
        return 2 * (2 * first + 3 * sum(rest))  # the data needs no gradient

    def weights(self, dtype: str) -> Weights:
        """The starting point of every contender, so that their results can be compared."""
        rng = np.random.default_rng(0)

        def draw(name: str, shape: Shape) -> np.ndarray:
            if len(shape) == 1:
                return np.full(shape, 1 if name.endswith("weight") else 0, dtype)  # gain or bias
            values = rng.standard_normal(shape, dtype)
            values *= (math.prod(shape[:-1]) + shape[-1]) ** -0.5
            return values

        return [{k: draw(k, v) for k, v in part.params.items()} for part in self.footprints()]


def _footprint(layer: Layer, shape: Shape) -> Footprint:
    *lead, width = shape
    positions = math.prod(lead)
    match layer:
        case ("Dense", units):
            return Footprint((*lead, units), _affine("", width, units), positions * width * units)
        case ("Conv2D", filters, size, 1, "same"):
            params = _affine("", size, size, width, filters)
            return Footprint((*lead, filters), params, positions * math.prod(params["weight"]))
        case ("MaxPool2D", size):
            return Footprint((lead[0] // size, lead[1] // size, width), {})
        case ("Flatten",):
            return Footprint((positions * width,), {})
        case ("Embedding", symbols, units):
            return Footprint((*shape, units), {"weight": (symbols, units)})
        case ("PositionEmbedding", length):
            return Footprint(shape, {"weight": (length, width)})
        case ("LSTM", units, True):
            params = _affine("", width, 4 * units) | {"recurrent_weight": (units, 4 * units)}
            return Footprint((*lead, units), params, positions * (width + units) * 4 * units)
        case ("TransformerBlock", _, hidden, True):
            params = _affine("attention_norm.", width) | _affine("hidden_norm.", width)
            for name in ("query", "key", "value", "output"):
                params |= _affine(f"attention.{name}.", width, width)
            params |= _affine("expand.", width, hidden) | _affine("contract.", hidden, width)
            return Footprint(
                shape, params, positions * width * (4 * width + 2 * hidden + 2 * positions)
            )
        case ("LayerNorm",) | ("BatchNorm",):
            return Footprint(shape, _affine("", width))
        case ("ReLU",) | ("Tanh",) | ("Dropout", _):
            return Footprint(shape, {})
    raise ValueError(f"the peers have no version of {layer}")


def _affine(prefix: str, *shape: int) -> dict[str, Shape]:
    return {f"{prefix}weight": shape, f"{prefix}bias": shape[-1:]}


def mlp(
    *widths: int, activation: str = "ReLU", after: Layer = (), regression: bool = False
) -> Network:
    """Dense layers. The layer `after` follows each activation."""
    between = [(activation,), after] if after else [(activation,)]
    hidden = [layer for units in widths[1:-1] for layer in [("Dense", units), *between]]
    runs = [(width, len(list(run))) for width, run in itertools.groupby(widths)]
    parts = [f"{width}×{n}" if n > 3 else "-".join([str(width)] * n) for width, n in runs]
    label = " ".join(["-".join(parts), activation, *after[:1]])
    return Network(label, widths[:1], (*hidden, ("Dense", widths[-1])), regression)


def cnn(side: int, channels: int, filters: Shape, classes: int, size: int = 3) -> Network:
    stages = [[("Conv2D", n, size, 1, "same"), ("ReLU",), ("MaxPool2D", 2)] for n in filters]
    layers = (*(layer for stage in stages for layer in stage), ("Flatten",), ("Dense", classes))
    label = f"CNN {side}×{side}×{channels}, {size}×{size} filters {list(filters)}, {classes} out"
    return Network(label, (side, side, channels), layers)


def lstm(symbols: int, width: int, units: int, length: int) -> Network:
    layers = (("Embedding", symbols, width), ("LSTM", units, True), ("Dense", symbols))
    return Network(f"LSTM {symbols}-{width}-{units}, length {length}", (length,), layers)


def gpt(symbols: int, width: int, heads: int, blocks: int, hidden: int, length: int) -> Network:
    layers = (
        ("Embedding", symbols, width),
        ("PositionEmbedding", length),
        *[("TransformerBlock", heads, hidden, True)] * blocks,
        ("LayerNorm",),
        ("Dense", symbols),
    )
    label = f"GPT {symbols}-{width}-{hidden}, {heads} heads, {blocks} blocks, length {length}"
    return Network(label, (length,), layers)
