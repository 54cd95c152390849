"""DataFrames of any library, and their rows: the values, and the names of the columns."""

from typing import Any

import numpy as np

from nnx.errors import InputError

Columns = tuple[str, ...]


def _as_frame(name: str, table: Any) -> Any:
    """A pandas frame as it is, any other as a narwhals frame, or None if `table` is no frame."""
    if isinstance(table, np.ndarray | list | tuple) or not hasattr(table, "columns"):
        return None
    import narwhals

    if narwhals.dependencies.is_pandas_dataframe(table):
        return table  # whose columns, unlike narwhals's, may repeat a name
    frame = narwhals.from_native(table, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        raise InputError(f"{name}: is a lazy frame, which holds no rows yet; collect it first")
    if isinstance(frame, narwhals.DataFrame):
        return frame
    if hasattr(table, "__arrow_c_stream__"):  # such as a RecordBatch
        return narwhals.from_arrow(table, backend="pyarrow")
    return None


def frame_values(name: str, table: Any) -> np.ndarray | None:
    """The cells of a frame as one array, or None if `table` is no frame."""
    frame = _as_frame(name, table)
    if frame is None:
        return None
    if not hasattr(frame, "iter_columns"):
        return np.asarray(frame)
    # Column by column, since a library's own conversion may turn dates into numbers.
    columns = [column.to_numpy() for column in frame.iter_columns()]
    for label, column in zip(frame.columns, columns, strict=True):
        if column.dtype.kind in "mM":
            raise InputError(
                f"{name}: expected real numbers, got {column.dtype} in column {label!r}; "
                "encode text and dates as numbers"
            )
    if any(column.dtype.kind not in "biuf" for column in columns):
        columns = [column.astype(object) for column in columns]
    return np.stack(columns, axis=1) if columns else np.empty((len(frame), 0))


def row_labels(row: Any) -> Columns | None:
    """The names of the entries of a frame's row, which is a pandas Series or a named tuple."""
    if isinstance(row, tuple):
        return getattr(row, "_fields", None)
    labels = getattr(row, "index", None)
    return None if labels is None or callable(labels) else tuple(map(str, labels))


def column_names(name: str, table: Any) -> Columns | None:
    """Of a frame, or of a list of frames or of rows with text labels. Otherwise None."""
    if not isinstance(table, list | tuple):
        frame = _as_frame(name, table)
        return None if frame is None else tuple(map(str, frame.columns))
    names = _item_names(name, table[0]) if table else None
    if names is not None:
        for number, item in enumerate(table):
            check_columns(f"{name}[{number}]", _item_names(name, item), names, f"{name}[0] has")
    return names


def _item_names(name: str, item: Any) -> Columns | None:
    if hasattr(item, "columns"):
        return column_names(name, item)
    labels = row_labels(item)
    # A Series with other labels, such as times, is a sequence and not a row.
    is_row = labels and (isinstance(item, tuple) or all(isinstance(x, str) for x in item.index))
    return labels if is_row else None


def check_columns(
    name: str,
    got: Columns | None,
    expected: Columns | None,
    source: str = "the model was trained on",
) -> None:
    if expected is None or got is None or got == expected:
        return
    # A named tuple has `_3` in place of a name such as "sepal length".
    pairs = enumerate(zip(got, expected, strict=False))
    if len(got) == len(expected) and all(a == b or f"_{i}" in (a, b) for i, (a, b) in pairs):
        return
    missing, extra = sorted({*expected} - {*got}), sorted({*got} - {*expected})
    problem = f"lack {missing} and add {extra}" if missing or extra else "are in another order"
    raise InputError(
        f"{name}: the columns {problem}; {source} {list(expected)}, so pass {name}[those names]"
    )


def check_row(name: str, row: Any, expected: Columns | None) -> None:
    """Check the labels of one row. Those that are not text count only if they are the columns'."""
    if expected is not None:
        labels = row_labels(row)
        if labels is not None and (_item_names(name, row) or {*labels} == {*expected}):
            check_columns(name, labels, expected)


def in_column(columns: Columns | None, place: tuple[int, ...] | list[int]) -> str:
    """For an error about the cell at `place`: the words that name its column, if it has one."""
    named = columns is not None and len(place) > 1 and place[-1] < len(columns)
    return f", in column {columns[place[-1]]!r}" if columns and named else ""
