"""Writes the files that every later release must open. Files that exist are never written again.

To cover a new layer, loss or optimizer, add a model under a new name and run this script. It
writes to the folder of the current format.
"""

import contextlib
import itertools
import tempfile
from pathlib import Path

import numpy as np

import nnx
from nnx.checkpoint.file import FORMAT

FOLDER = Path(__file__).parent / f"format_{FORMAT}"
rng = np.random.default_rng(0)
TABLE, IMAGES = rng.normal(size=(6, 3)), rng.normal(size=(6, 6, 6, 1))
IDS = rng.integers(1, 5, (6, 4)) * (np.arange(4) < rng.integers(2, 5, (6, 1)))
SERIES, VALUES = rng.normal(size=(6, 8, 2)), rng.normal(size=6)
BLOCK = nnx.Shared("block", [nnx.Dense(3, init=nnx.Normal(0.5)), nnx.Tanh()])
ACTIVATIONS = [nnx.GELU(), nnx.LeakyReLU(), nnx.Sigmoid(), nnx.SiLU(), nnx.Softmax()]


@nnx.register
def swish(xp, x):
    return x / (1 + xp.exp(-x))


@nnx.register
def log_cosh(xp, output, target):
    return xp.log(xp.cosh(output - target))


# fmt: off
MODELS = {
    "classifier": (
        [nnx.Standardize(), nnx.Dense(4, bias=False), nnx.BatchNorm(), nnx.ReLU(),
         nnx.Dropout(0.2), nnx.Dense(3)],
        nnx.CrossEntropy(label_smoothing=0.1),
        nnx.AdamW(0.01, schedule=nnx.Warmup(2, then=nnx.Cosine(9))),
        TABLE, np.array(list("abcabc")),
    ),
    "unfinished": (
        [nnx.Dense(2), nnx.Dense(1)], nnx.Huber(), nnx.Adam(0.01), TABLE, VALUES,
    ),
    "containers": (
        [nnx.GaussianNoise(0.1), nnx.Residual([BLOCK]), BLOCK, nnx.LayerNorm(),
         nnx.Parallel([*ACTIVATIONS, nnx.Softplus(), nnx.Step()], "concat"), nnx.Dense(1)],
        nnx.MeanSquaredError(), nnx.SGD(0.01, 0.9, schedule=nnx.StepDecay(2)), TABLE, VALUES,
    ),
    "images": (
        [nnx.RandomFlip(), nnx.RandomShift(1), nnx.Conv2D(2, 3), nnx.MaxPool2D(2),
         nnx.AveragePool2D((2, 1)), nnx.Flatten(), nnx.Dense(1)],
        nnx.BinaryCrossEntropy(), nnx.RMSprop(momentum=0.5), IMAGES, VALUES > 0,
    ),
    "series": (
        [nnx.Conv1D(2, 2, padding="causal"), nnx.MaxPool1D(2), nnx.AveragePool1D(2),
         nnx.Reshape((4, 1)), nnx.GlobalMaxPool(), nnx.Dense(1)],
        nnx.Huber(), nnx.Adam(clip_norm=1), SERIES, VALUES,
    ),
    "recurrent": (
        [nnx.Masking(), nnx.RNN(2, True), nnx.Bidirectional(nnx.GRU(2, True)), nnx.LSTM(2)],
        nnx.Quantile((0.1, 0.9)), nnx.SGD(0.1), SERIES, VALUES,
    ),
    "attention": (
        [nnx.Embedding(5, 4, padding_id=0), nnx.PositionEmbedding(4), nnx.SinusoidalPositions(),
         nnx.MultiHeadAttention(2), nnx.TransformerBlock(2, 3, True), nnx.GlobalAveragePool(),
         nnx.Dense(1)],
        nnx.MeanAbsoluteError(), nnx.SGD(0.1), IDS, VALUES,
    ),
    "decoder": (
        [nnx.ConvTranspose2D(4, 3, 2, "same"), nnx.GroupNorm(2), nnx.Upsample2D(2, "linear"),
         nnx.GlobalAveragePool(), nnx.Dense(2)],
        nnx.Gaussian(), nnx.SGD(0.01, lr_factors={"0": 0.1}), IMAGES, VALUES,
    ),
    "rotary": (
        [nnx.Embedding(5, 8, padding_id=0), nnx.ConvTranspose1D(8, 3, 2), nnx.Upsample1D(),
         nnx.RMSNorm(), nnx.MultiHeadAttention(2, True, key_heads=1, rotary=True),
         nnx.Parallel([nnx.FirstStep(), nnx.LastStep()]), nnx.Dense(1)],
        nnx.Poisson(), nnx.SGD(0.01), IDS, IDS[:, 0],
    ),
    "parts": (
        [nnx.Part([nnx.Dense(3), BLOCK, nnx.Dense(3, tied_to="0.weight")], scales_targets=True),
         BLOCK, nnx.Dense(1)],
        nnx.MeanSquaredError(), nnx.SGD(0.1), TABLE, VALUES,
    ),
    "functions": (
        [nnx.Dense(4), nnx.Lambda(swish), nnx.Dense(1)], log_cosh, nnx.SGD(0.1), TABLE, VALUES,
    ),
}
# fmt: on


def write(name, layers, loss, optimizer, x, y):
    scales = name in ("unfinished", "containers", "series", "attention")
    options = {"penalty": nnx.L2(0.01), "standardize_targets": scales}
    model = nnx.Model(layers, loss=loss, optimizer=optimizer, seed=0, compile=False, **options)
    callbacks = [nnx.Checkpoint(FOLDER / f"{name}.safetensors")]
    if name == "unfinished":  # has best weights, and a weight with counters of its own
        model.freeze(0)
        callbacks.append(nnx.EarlyStopping(monitor="loss"))
    model.fit(x, y, epochs=3, callbacks=callbacks)
    model = nnx.load(FOLDER / f"{name}.safetensors")
    saved = model(x)
    model.train_step(x, y)
    np.savez(FOLDER / f"{name}.npz", x=x, y=y, saved=saved, after_a_step=model(x))


def resume(model, folder):
    """Train on until three callbacks, which were under way, have stopped it."""
    callbacks = [
        nnx.EarlyStopping(4),
        nnx.ReduceOnPlateau(2),
        nnx.Checkpoint(folder / "best", monitor="val_loss"),
    ]
    options = {"batch_size": 2, "validation_data": (TABLE, -VALUES), "callbacks": callbacks}
    return model.fit(TABLE, VALUES, epochs=30, **options)


def write_interrupted(path):
    """A run that was stopped inside its third epoch, and where it ends if it goes on."""
    steps = itertools.count()

    class Interrupting(nnx.SGD):
        def update(self, *arguments):
            if next(steps) == 7:
                raise KeyboardInterrupt
            return super().update(*arguments)

    options = {"loss": nnx.MeanSquaredError(), "seed": 0, "compile": False}
    model = nnx.Model([nnx.Dense(1)], optimizer=Interrupting(0.05), **options)
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(KeyboardInterrupt):
            resume(model, Path(folder))
        model.optimizer = nnx.SGD(model.lr)
        model.notes["checkpoint every n"] = 5.0
        model.save(path)
        saved, stepped = model(TABLE), nnx.load(path)
        stepped.train_step(TABLE, VALUES)
        resume(model, Path(folder))
        ends = [model.epoch, model.lr]
    results = {
        "saved": saved,
        "after_a_step": stepped(TABLE),
        "resumed": model(TABLE),
        "ends": ends,
    }
    np.savez(path.with_suffix(".npz"), x=TABLE, y=VALUES, **results)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, parts in MODELS.items():
        if not (FOLDER / f"{name}.safetensors").exists():
            write(name, *parts)
    if not (FOLDER / "interrupted.safetensors").exists():
        write_interrupted(FOLDER / "interrupted.safetensors")
