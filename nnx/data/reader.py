"""Reads data into checked fields. Nothing about the model changes until they are accepted."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import Array, Arrays, Shape
from nnx.data import labels
from nnx.data.convert import as_array, is_sparse, on_host, take_rows, to_host
from nnx.data.frames import Columns, check_columns, check_row, column_names
from nnx.data.values import check_finite, check_ids
from nnx.errors import InputError
from nnx.losses.base import Loss
from nnx.runtime.network import Network
from nnx.runtime.ranks import ALONE, Ranks
from nnx.runtime.structure import Structure


@dataclass(frozen=True)
class Field:
    """What the first training data showed of one field, and later data must keep to."""

    columns: Columns | None = None
    classes: labels.Classes | None = None
    """The label of each class, unless labels are the numbers 0, 1, 2, ..."""
    flat: bool | None = None
    """Whether targets left out the output's last axis of 1. None before any training."""


Schema = Mapping[str, Field]
"""By name. A bare array of inputs is the field `"x"`, and one of targets the field `"y"`."""


class Data(NamedTuple):
    """Rows as the user holds them."""

    x: Any
    y: Any
    weights: Any = None


class Examples(NamedTuple):
    """Checked rows."""

    fields: Arrays
    """`"x"` is a NumPy, sparse or device array. `"y"` and any `"weights"` are NumPy arrays."""
    structure: Structure
    schema: Schema
    """The schema that training on these rows would fix."""
    mask: np.ndarray | None = None
    """(rows, time), False where the output is padding."""

    @property
    def rows(self) -> int:
        return len(self.fields["y"])

    @property
    def output_shape(self) -> Shape:
        return (self.rows, *self.structure.output_shape)

    def with_fields(self, **fields: Array) -> "Examples":
        return self._replace(fields=self.fields | fields)


class Reader:
    """Checks data against a network, its loss and the schema of its training data."""

    def __init__(self, network: Network, loss: Loss | None, schema: Schema) -> None:
        self.network, self.loss, self.schema = network, loss, schema

    def accept(self, examples: Examples) -> None:
        """Fit the model to these training rows: build its weights, and fix its schema."""
        self.network.build(examples.structure)
        self.schema = examples.schema

    def inputs(self, x: Any) -> tuple[Array, Structure]:
        """`x` as a checked array. The first rows that pass build the weights."""
        x, structure, _ = self._inputs(x, self.schema["x"], None, ALONE)
        self.network.build(structure)
        return x, structure

    def row_or_rows(self, x: Any) -> tuple[Array, bool]:
        """`x` as a batch, whose values are unchecked, and whether it was one row on its own."""
        built, expected = self.network.built, self.schema["x"].columns
        columns = _columns("x", x, expected)
        array = as_array("x", x, self.network.backend, columns)
        if array.ndim != (1 if built is None else len(built.row_shape)):
            return array, False
        check_row("x", x, expected)
        return (array.reshape(1, -1).tocsr() if is_sparse(array) else array[None, ...]), True

    def examples(
        self,
        data: Data,
        ranks: Ranks = ALONE,
        shared: bool = False,
        training: Examples | None = None,
        trains: bool = True,
    ) -> Examples:
        """`data`, checked against the model, or against the `training` rows.

        If all ranks have the same rows, which are then `shared`, each checks a part of the inputs.
        Only data that `trains` the model may show that its classes are other numbers than 0, 1, ...
        """
        assert self.loss is not None
        schema = self.schema if training is None else training.schema
        if data.y is None:
            raise InputError("y: is missing; give a target for each row of x")
        y_columns = _columns("y", data.y, schema["y"].columns)
        first = None if training is None else training.structure
        x, structure, x_columns = self._inputs(
            data.x, schema["x"], first, ranks if shared else ALONE
        )
        y = self._on_host("y", data.y)
        if y.shape[:1] != tuple(x.shape[:1]):
            raise InputError(
                f"y: expected {x.shape[0]} rows, as x has, got shape {y.shape}; "
                "give a target for each"
            )
        shape, mask = (len(y), *structure.output_shape), self._mask(x, structure)
        if schema["y"].flat is None:
            classes = schema["y"].classes or self._find_classes(y, shape, mask, ranks, trains)
            is_flat = (*y.shape[1:], 1) == labels.estimated_row(self.loss, shape[1:])
            schema = {**schema, "y": Field(y_columns, classes, is_flat)}
        if mask is not None and y.shape[: mask.ndim] == mask.shape:
            y = _without_padding(self.loss, y, shape, mask, schema["y"].classes)
        if x_columns and schema["x"].columns is None:
            schema = {**schema, "x": replace(schema["x"], columns=x_columns)}
        fields = {"x": x, "y": self._targets(y, shape, schema["y"].classes, y_columns)}
        if data.weights is not None:
            leading = fields["y"].shape[: max(len(shape) - 1, 1)]
            fields["weights"] = self.weights(data.weights, leading)
        return Examples(fields, structure, schema, mask)

    def _find_classes(
        self, y: np.ndarray, shape: Shape, mask: np.ndarray | None, ranks: Ranks, trains: bool
    ) -> labels.Classes | None:
        loss, gather = self.loss, functools.partial(ranks.gather, "labels")
        assert loss is not None
        real = y
        if mask is not None and y.shape[: mask.ndim] == mask.shape and mask.any():
            real = _without_padding(loss, y, shape, mask, None)
        if not (trains or labels.is_text(real)):
            return None
        classes = labels.find_classes(loss, real, shape, gather)
        if (
            classes is not None
            and len(classes) < (loss.class_count(shape) or 0)
            and mask is not None
        ):
            return labels.find_classes(
                loss, y, shape, gather
            )  # padding may have a class of its own
        return classes

    def _on_host(self, name: str, values: Any) -> np.ndarray:
        if type(values) is np.ndarray:
            return values
        return on_host(name, to_host(self.network.backend, values))

    def _inputs(
        self, given: Any, field: Field, reference: Structure | None, checkers: Ranks
    ) -> tuple[Array, Structure, Columns | None]:
        network, backend, name = self.network, self.network.backend, "x"
        columns = _columns(name, given, field.columns)
        x = part = as_array(name, given, backend, columns)
        if checkers.size > 1 and isinstance(x, np.ndarray):
            part = np.array_split(x, checkers.size)[checkers.rank]
            name = f"x (part {checkers.rank + 1} of {checkers.size})"
        try:
            structure = network.structure(tuple(x.shape[1:]), reference)
        except InputError as error:
            is_row = network.built is not None and tuple(x.shape) == network.built.row_shape
            remedy = "; give one row as x[None]" if is_row else ""
            error.args = (f"{error} (tried on 2 rows; x has shape {tuple(x.shape)}{remedy})",)
            raise
        if structure.ids is not None:
            check_ids(name, part, backend, structure.ids, columns)
            return x, structure, columns
        check_finite(name, part, backend, structure.widest_input, columns)
        for places, count in structure.id_columns:
            rows = to_host(backend, take_rows(backend, part, slice(None)))
            ids = rows.reshape(len(rows), -1)[:, places]
            chosen = tuple(columns[place] for place in places) if columns and x.ndim == 2 else None
            check_ids(f"{name} (columns {places.tolist()!r:.40})", ids, backend, count, chosen)
        return x, structure, columns

    def _mask(self, x: Array, structure: Structure) -> np.ndarray | None:
        if not structure.masked:
            return None
        backend, count, size = self.network.backend, x.shape[0], structure.mask_rows
        pieces = (slice(start, min(start + size, count)) for start in range(0, count, size))
        blocks = (to_host(backend, take_rows(backend, x, piece)) for piece in pieces)
        return np.concatenate([structure.output_mask(block) for block in blocks])

    def _targets(
        self, y: np.ndarray, shape: Shape, classes: labels.Classes | None, columns: Columns | None
    ) -> np.ndarray:
        network, loss = self.network, self.loss
        assert loss is not None
        if classes is not None:
            y = labels.encode(loss, y, shape, classes)
        y = as_array("y", y, network.backend, columns)
        dtype = network.wide if network.scales_targets else network.dtype
        check_finite("y", y, network.backend, dtype, columns)
        return loss.check(y, shape)

    def weights(self, given: Any, shape: Shape) -> np.ndarray:
        """Checked weights, over some leading axes of `shape`."""
        backend, dtype = self.network.backend, self.network.dtype
        weights = as_array("sample_weight", to_host(backend, given), backend)
        if weights.shape != shape[: weights.ndim]:
            either = f" or {shape}" if len(shape) > 1 else ""
            raise InputError(
                f"sample_weight: expected shape {shape[:1]}{either}, got {weights.shape}; "
                "give a weight for each row"
            )
        check_finite("sample_weight", weights, backend, dtype)
        if weights.min() < 0:
            raise InputError(f"sample_weight: must not be negative, got {weights.min()}")
        return weights.astype(dtype, copy=False)


def _columns(name: str, table: Any, expected: Columns | None) -> Columns | None:
    """The names of the columns of `table`, if it has any, which must be those `expected`."""
    if type(table) is np.ndarray:
        return None
    columns = column_names(name, table)
    check_columns(name, columns, expected)
    if columns is None and expected and isinstance(table, list | tuple):
        for row in table:
            check_row(name, row, expected)
    return columns


def _without_padding(
    loss: Loss, y: np.ndarray, shape: Shape, mask: np.ndarray, classes: labels.Classes | None
) -> np.ndarray:
    """`y` with a valid target at each padded step, where it may hold anything."""
    if mask.all():
        return y
    if not mask.any():
        if labels.has_distributions(loss, y, shape):
            return np.full(y.shape, 1 / shape[-1])
        return np.full(y.shape, classes[0] if classes else 0)
    y = y.copy()
    y[~mask] = y[np.unravel_index(mask.argmax(), mask.shape)]  # the first real step's
    return y
