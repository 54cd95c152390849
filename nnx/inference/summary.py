"""A network's layers as a table."""

import math

from nnx.layers.base import is_within
from nnx.runtime.network import Network


class Text(str):
    """A string that a notebook or a prompt shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def summary(network: Network, frozen: tuple[str, ...]) -> Text:
    structure = network.need_built()
    sizes = {path: math.prod(x.shape) for path, x in structure.variables.items() if x.trainable}
    rows = [("Path", "Layer", "Output", "Parameters")]
    rows.append(("", "input", _shape(structure.row_shape), ""))
    left = dict(sizes)
    # Inner layers end first, so each parameter is counted once.
    for path, layer, shape in structure.calls:
        own = [left.pop(name) for name in list(left) if is_within(name, (path,))]
        rows.append((path, type(layer).__name__, _shape(shape), f"{sum(own):,}" if own else ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>", widths, strict=True))
    trainable = sum(size for path, size in sizes.items() if not is_within(path, frozen))
    total = f"{sum(sizes.values()):,} parameters in {network.dtype}, {trainable:,} trainable"
    return Text("\n".join([*(layout.format(*row).rstrip() for row in rows), total]))


def _shape(row: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, ('rows', *row)))})"
