"""A file that is cut short, altered or too large gives a CheckpointError, and nothing worse."""

import contextlib
import copy
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnx
from nnx.checkpoint import file
from tests.checkpoint.example import X, assert_same_state, new_model, train


class Saved:
    def __init__(self, model, path):
        self.model, self.path = model, path
        model.save(path)
        self.content = path.read_bytes()
        with file.opened(path) as stored:
            self.description, self.arrays = stored.description, stored.read_arrays()

    def load_bytes(self, content):
        self.path.write_bytes(content)
        return nnx.load(self.path)

    def load_edited(self, place=(), value=None, arrays=None):
        """Load after a change that comes with right checksums, as from a faulty writer."""
        inner = description = copy.deepcopy(self.description)
        for key in place[:-1]:
            inner = inner[key]
        if place:
            inner[place[-1]] = value
        file.write(self.path, description, self.arrays if arrays is None else arrays)
        return nnx.load(self.path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = new_model(compile=False)
    train(model, 1)
    return Saved(model, tmp_path_factory.mktemp("damage") / "model.safetensors")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    layers = [nnx.Conv2D(2, 3), nnx.MaxPool2D(2), nnx.GlobalAveragePool(), nnx.Dense(2)]
    model = nnx.Model(layers, input_shape=(6, 6, 1), compile=False)
    return Saved(model, tmp_path_factory.mktemp("damage") / "images.safetensors")


def places_in(value, place=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    return [
        found for key in keys for found in [(*place, key), *places_in(value[key], (*place, key))]
    ]


@given(st.floats(0, 1, exclude_max=True), st.binary(min_size=1))
def test_a_file_cut_short_or_with_more_at_its_end(saved, share, more):
    for content in (saved.content[: int(share * len(saved.content))], saved.content + more):
        with pytest.raises(nnx.CheckpointError, match=r"model\.safetensors: "):
            saved.load_bytes(content)


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_a_changed_bit_is_noticed_or_changes_nothing(saved, random):
    content = bytearray(saved.content)
    content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    with contextlib.suppress(nnx.CheckpointError):
        assert_same_state(saved.load_bytes(content), saved.model)


ODD = [None, True, -1, 0, 1, 7, 10**10, 10**30, 0.5, "", "x", [], [3], [[2]], {}, {"float": "nan"}]


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_any_edit_of_the_description_is_refused_or_gives_a_model_that_runs(saved, images, random):
    source = random.choice([saved, images])
    place, value = random.choice(places_in(source.description)), random.choice(ODD)
    with contextlib.suppress(nnx.CheckpointError):
        model = source.load_edited(place, value)
        rows = X if source is saved else np.ones((3, *model.input_shape))
        assert len(model.predict(rows)) == len(rows)


@given(st.data())
def test_an_array_that_is_missing_extra_or_of_another_shape_or_dtype(saved, data):
    name = data.draw(st.sampled_from(sorted(saved.arrays)))
    array, others = saved.arrays[name], {k: v for k, v in saved.arrays.items() if k != name}
    other_float = np.float16 if name.endswith(".mean") else float  # a mean may be either width
    wrong = (array[None], np.append(array, array), *map(array.astype, (other_float, np.int32)))
    for arrays in (
        others,
        saved.arrays | {f"{name}2": array},
        *(others | {name: x} for x in wrong),
    ):
        with pytest.raises(nnx.CheckpointError, match=re.escape(name.partition("/")[2])):
            saved.load_edited(arrays=arrays)


@given(st.integers(10**5, 10**18))
def test_huge_sizes_are_refused_before_anything_is_allocated(images, size):
    conv, dense = (("model", "layers", index, "settings") for index in (0, 3))
    for place, value, message in [
        ((*dense, "units"), size, "the file has|over the limit"),
        ((*conv, "padding"), size, "over the limit|not describe a usable model"),
        (("model", "input_shape"), [size, size, 1], "over the limit"),
    ]:
        with (
            pytest.raises(nnx.CheckpointError, match=message),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(nnx.model, "restore", lambda *args, **options: pytest.fail("went on"))
            images.load_edited(place, value)


def test_the_limit_on_sizes_can_be_set(images):
    images.load_bytes(images.content)
    with pytest.raises(nnx.CheckpointError, match="pass a larger max_values"):
        nnx.load(images.path, max_values=50)


def test_a_huge_array_that_belongs_to_nothing_is_not_read(saved, monkeypatch):
    with pytest.raises(nnx.CheckpointError):
        saved.load_edited(arrays=saved.arrays | {"optimizer/extra": np.zeros(10**6)})
    monkeypatch.setattr(file, "_arrays_checksum", lambda arrays: pytest.fail("was read"))
    with pytest.raises(nnx.CheckpointError, match=r"optimizer/extra.*belongs to nothing"):
        nnx.load(saved.path)


@given(st.integers(file.MAX_HEADER_BYTES + 1, 2**64 - 1))
def test_a_header_over_the_limit(saved, size):
    with pytest.raises(nnx.CheckpointError, match="the limit is"):
        saved.load_bytes(size.to_bytes(8, "little") + saved.content[8:])


@pytest.mark.parametrize("depth", [100, 100_000])
def test_a_description_nested_too_deeply(saved, depth, monkeypatch):
    text = json.dumps(saved.description).replace('"seed": 1', f'"seed": {"[" * depth}{"]" * depth}')
    dumps = json.dumps
    monkeypatch.setattr(json, "dumps", lambda x, **options: text if "model" in x else dumps(x))
    with pytest.raises(nnx.CheckpointError, match=r"nest deeper|not usable JSON"):
        saved.load_edited()


def test_a_description_cannot_choose_the_backend(saved):
    with pytest.raises(nnx.CheckpointError, match=r"unknown settings \['backend'\]"):
        saved.load_edited(("model", "backend"), "cupy")
