"""The file keeps arrays as they were, and a failed write leaves the old file."""

import os
import pickle
import stat

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import load_file, save_file

from nnx.checkpoint import file
from nnx.errors import CheckpointError

OLD = {"w": np.arange(6.0).reshape(2, 3)}


def read(path):
    with file.opened(path) as stored:
        return stored.description, stored.read_arrays()


@pytest.fixture
def path(tmp_path):
    file.write(tmp_path / "model.safetensors", {"version": "old"}, OLD)
    return tmp_path / "model.safetensors"


@given(
    st.booleans(),
    arrays.arrays(
        arrays.integer_dtypes(endianness="=")
        | arrays.floating_dtypes(endianness="=")
        | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
)
def test_arrays_of_any_dtype_and_order_come_back(tmp_path_factory, transposed, array):
    path = tmp_path_factory.getbasetemp() / "any.safetensors"
    given = {"a": array.T if transposed else array, "fortran": np.asfortranarray(OLD["w"])}
    file.write(path, {"é": [1]}, given)
    description, found = read(path)
    assert description == {"é": [1]}
    for loaded in (found, load_file(path)):
        for name, value in given.items():
            np.testing.assert_array_equal(loaded[name], value, strict=True)


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_write_that_fails_halfway_leaves_the_old_file_and_nothing_else(
    path, monkeypatch, failure
):
    def lose_half(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        raise failure

    monkeypatch.setattr(os, "fsync", lose_half)
    with pytest.raises(type(failure)):
        file.write(path, {"version": "new"}, OLD)
    assert read(path)[0] == {"version": "old"}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
def test_replacing_a_file_keeps_its_permissions_and_links_to_it(path):
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    file.write(link, {"version": "new"}, OLD)
    assert link.is_symlink() and read(path)[0] == {"version": "new"}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_write_protected_file_is_not_replaced(path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *args: False)  # no mode stops an administrator
    with pytest.raises(PermissionError, match="write-protected"):
        file.write(path, {"version": "new"}, OLD)
    assert read(path)[0] == {"version": "old"}


def test_a_description_too_large_to_load_is_not_written(path):
    with pytest.raises(CheckpointError, match=f"the limit is {file.MAX_HEADER_BYTES:,}"):
        file.write(path, {"notes": "x" * file.MAX_HEADER_BYTES}, OLD)
    assert read(path)[0] == {"version": "old"}


def test_missing_folders_are_made_and_a_folder_is_not_replaced(tmp_path):
    file.write(tmp_path / "runs" / "1" / "model", {}, OLD)
    with pytest.raises(CheckpointError, match="is a folder"):
        file.write(tmp_path / "runs", {}, OLD)
    assert read(tmp_path / "runs" / "1" / "model")[0] == {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(OLD)), "not a safetensors file"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: save_file(OLD, path), "not saved by nnx.*set_weights"),
        (lambda path: save_file(OLD, path, {"nnx.format": "3"}), "format '3'.*upgrade nnx"),
    ],
)
def test_other_files_are_named_for_what_they_are(path, make, message):
    make(path)
    with pytest.raises(CheckpointError, match=f"model.safetensors: .*{message}"):
        read(path)
