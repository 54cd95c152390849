"""Every name and parameter of the emulation exists in the installed CuPy."""

import inspect
import re
from types import SimpleNamespace

import pytest

from tests.nnx_cupy.emulation.fake_cupy import fake_cupy

pytestmark = pytest.mark.cuda_offline


def members(fake, path=()):
    """Each public function, class, method and property, with its path from `cupy`."""
    for name, value in vars(fake).items():
        if name in ("__init__", "__call__", "__enter__", "__add__") or not name.startswith("_"):
            yield (*path, name), value
            if isinstance(value, SimpleNamespace | type):
                yield from members(value, (*path, name))


def real_member(path):
    import cupy

    value = cupy
    for name in path:
        value = getattr(value, name)
    return value


def parameters(function, name):
    """The names that a function takes. Cython leaves them in the first line of the docstring."""
    written = re.match(rf"\s*[\w.]*{name}\((.*?)\)( ->|$)", function.__doc__ or "", re.MULTILINE)
    if written:
        names = [part.partition("=")[0].split()[-1] for part in written[1].split(",") if part]
    else:
        names = list(inspect.signature(function).parameters)
    return [name for name in names if name not in ("self", "*", r"\*")]


MEMBERS = {".".join(path): (path, value) for path, value in members(fake_cupy)}


@pytest.mark.parametrize(("path", "fake"), MEMBERS.values(), ids=MEMBERS)
def test_cupy_has_the_name_and_takes_the_same_arguments(path, fake):
    real, name = real_member(path), path[-1]
    if not inspect.isfunction(fake) or name in ("__enter__", "__add__"):
        return
    if name == "__init__" and not hasattr(real, "__code__"):
        real, name = real_member(path[:-1]), path[-2]
    ours = inspect.signature(fake).parameters.values()
    theirs = parameters(real, name)
    in_order = [p.name for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
    assert in_order == theirs[: len(in_order)]
    assert {p.name for p in ours if p.kind is p.KEYWORD_ONLY} <= set(theirs)


def test_cupy_has_the_attributes_that_the_emulation_sets_on_objects():
    import cupy

    assert all(hasattr(cupy.ndarray, name) for name in ("device", "__dlpack_device__"))
    assert hasattr(cupy.cuda.Device, "id") and hasattr(cupy.cuda.MemoryPointer, "ptr")
    assert cupy.cuda.Stream.null.ptr == 0
    errors = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
    assert all(issubclass(error, RuntimeError) for error in errors)


def test_cublas_is_found_or_named_as_missing():
    from nnx.errors import BackendError
    from nnx_cupy.cublas import library_path

    try:
        assert "cublas" in library_path()
    except BackendError as error:
        assert "found no cuBLAS; install" in str(error)
