"""The checkpoint file: arrays and a JSON description in safetensors form, written atomically."""

import contextlib
import json
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nnx.arrays import Spec
from nnx.errors import CheckpointError

FORMAT = 2
MAX_HEADER_BYTES = 90 << 20
"""The header holds the description, and the name and shape of each array."""

DTYPES = {"BOOL": "bool"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
}
DAMAGED = "the file was changed or damaged after it was saved; use another copy"

PathLike: TypeAlias = str | os.PathLike[str]


def write(path: PathLike, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Replace `path` with a new checkpoint, or leave it as it was.

    The safetensors library would first gather the whole file in memory, more than once.
    """
    arrays = {name: np.asarray(x, x.dtype.newbyteorder("<"), "C") for name, x in arrays.items()}
    specs = {name: Spec(x.shape, x.dtype.name) for name, x in arrays.items()}
    start = header(description, specs, _arrays_checksum(arrays))
    replace_file(path, [start, *(arrays[name].reshape(-1).data for name in _in_file_order(specs))])


def header(description: Mapping[str, Any], specs: Mapping[str, Spec], checksum: str = "") -> bytes:
    """The start of a file with such arrays. One that could not be read is refused."""
    text = json.dumps(description, allow_nan=False, separators=(",", ":"))
    entries: dict[str, Any] = {
        "__metadata__": {
            "nnx.format": str(FORMAT),
            "nnx.description": text,
            "nnx.description_crc32": _text_checksum(text),
            "nnx.arrays_crc32": checksum,
        }
    }
    codes, end = {dtype: code for code, dtype in DTYPES.items()}, 0
    for name in _in_file_order(specs):
        shape, dtype = specs[name]
        if dtype not in codes:
            raise CheckpointError(f"cannot save the {dtype} array {name!r}; keep real numbers")
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (start, end)}
    content = json.dumps(entries, separators=(",", ":")).encode()
    content += b" " * (-len(content) % 8)  # aligns the arrays
    first_bytes = len(content).to_bytes(8, "little") + content
    _check_start(first_bytes[:9])
    return first_bytes


def _in_file_order(specs: Mapping[str, Spec]) -> list[str]:
    """Wider dtypes first, which keeps every array aligned."""
    return sorted(specs, key=lambda name: (-np.dtype(specs[name].dtype).itemsize, name))


def replace_file(path: PathLike, parts: Iterable[bytes | memoryview]) -> None:
    """Write beside `path` and then rename, so that a crash leaves the old file or the new one."""
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise CheckpointError(f"{path} is a folder or a device; give the name of a file")
    if path.exists() and not os.access(path, os.W_OK):  # a rename would not ask
        raise PermissionError(f"{path} is write-protected")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)  # a private file stays private
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Stored:
    """An open checkpoint, of which only the header has been read."""

    format: int
    description: dict[str, Any]
    specs: dict[str, Spec]
    read_arrays: Callable[[], dict[str, np.ndarray]]


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Stored]:
    """Open a checkpoint. Any `CheckpointError` raised meanwhile gets the path put before it."""
    from safetensors import SafetensorError, safe_open

    path = Path(path).expanduser()
    try:
        with open(path, "rb") as raw:
            _check_start(raw.read(9))
        with safe_open(path, framework="numpy") as file:
            yield _read_header(file)
    except SafetensorError as error:
        raise CheckpointError(
            f"{path}: not a whole safetensors file ({error}); it may have been cut short"
        ) from error
    except CheckpointError as error:
        error.args = (f"{path}: {error}",)
        raise


def _read_header(file: Any) -> Stored:
    metadata, names = file.metadata() or {}, file.keys()
    if "nnx.format" not in metadata:
        raise CheckpointError(
            "this safetensors file was not saved by nnx; to use its arrays, read them with "
            "safetensors.numpy.load_file and pass them to model.set_weights"
        )
    if metadata["nnx.format"] not in map(str, range(1, FORMAT + 1)):
        raise CheckpointError(
            f"the file is of format {metadata['nnx.format'][:20]!r}, and this release reads "
            f"formats up to {FORMAT}; upgrade nnx"
        )
    text = metadata.get("nnx.description", "")
    if _text_checksum(text) != metadata.get("nnx.description_crc32"):
        raise CheckpointError(f"the description does not match its checksum: {DAMAGED}")
    try:
        description = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the description is not usable JSON ({error})") from error
    if not isinstance(description, dict):
        raise CheckpointError("the description is not a JSON object")

    def read_arrays() -> dict[str, np.ndarray]:
        arrays = {name: file.get_tensor(name) for name in names}
        if _arrays_checksum(arrays) != metadata.get("nnx.arrays_crc32"):
            raise CheckpointError(f"the arrays do not match their checksum: {DAMAGED}")
        return arrays

    specs = {name: _spec(file.get_slice(name)) for name in names}
    return Stored(int(metadata["nnx.format"]), description, specs, read_arrays)


def _spec(entry: Any) -> Spec:
    return Spec(tuple(entry.get_shape()), DTYPES.get(entry.get_dtype(), entry.get_dtype()))


def _check_start(first_bytes: bytes) -> None:
    """A safetensors file starts with the length of its JSON header, in eight bytes."""
    if first_bytes[8:9] not in (b"{", b""):
        raise CheckpointError("not a safetensors file; nnx loads only what model.save wrote")
    size = int.from_bytes(first_bytes[:8], "little")
    if size > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"the header takes {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}; "
            "keep large values out of the layers' settings, and use shorter labels"
        )


def _text_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _arrays_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].reshape(-1).data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"
