"""Files of each format, which every release must open, predict from and train on."""

import re
from pathlib import Path

import numpy as np
import pytest

import nnx
from nnx.checkpoint import file
from nnx.checkpoint.description import known_names
from tests.checkpoint.make_files import resume

FILES = sorted(Path(__file__).parent.glob("format_*/*.safetensors"))


def on_each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}-{x.stem}")


@on_each(FILES)
def test_an_old_file_predicts_and_trains_as_it_did(path):
    model = nnx.load(path)
    with np.load(path.with_suffix(".npz")) as then:
        np.testing.assert_allclose(model(then["x"]), then["saved"], atol=1e-5)
        model.train_step(then["x"], then["y"])
        np.testing.assert_allclose(model(then["x"]), then["after_a_step"], atol=1e-5)


@on_each([path for path in FILES if path.stem == "interrupted"])
def test_a_run_that_was_saved_inside_an_epoch_ends_as_it_did(path, tmp_path):
    model = nnx.load(path)
    (tmp_path / "best").write_bytes(path.read_bytes())  # the best so far, which must stay
    resume(model, tmp_path)
    with np.load(path.with_suffix(".npz")) as then:
        np.testing.assert_allclose(model(then["x"]), then["resumed"], atol=1e-5)
        assert [model.epoch, model.lr] == then["ends"].tolist()[:2]
    assert (tmp_path / "best").read_bytes() == path.read_bytes()
    assert model.notes["checkpoint every n"] == 5


def test_the_files_cover_every_class_that_can_be_saved():
    covered = {"nnx.Optimizer"}  # which is abstract
    for path in FILES:
        with file.opened(path) as stored:
            covered |= set(re.findall(r"nnx\.\w+", str(stored.description)))
    classes = {name for name, item in known_names().items() if isinstance(item, type)}
    assert {name for name in classes - covered if name.startswith("nnx.")} == set()
