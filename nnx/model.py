"""The model: layers, a loss and an optimizer, with everything that users call."""

import copy
import difflib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nnx.arrays import Array, Shape, Spec
from nnx.backend import Backend, find_backend
from nnx.checkpoint import saving
from nnx.checkpoint.description import Custom
from nnx.checkpoint.file import PathLike
from nnx.checkpoint.state import MAX_VALUES, ModelState, capture, check_state, restore
from nnx.data.labels import decode, read_classes
from nnx.data.paths import read_paths, read_weights
from nnx.data.reader import Data, Examples, Field, Reader
from nnx.errors import InputError
from nnx.export.onnx import write_onnx
from nnx.inference.activations import Activations
from nnx.inference.generation import Generation, Generator
from nnx.inference.jacobian import jacobian_function
from nnx.inference.outputs import Finish, Outputs
from nnx.inference.predictor import NetworkPredictor
from nnx.inference.stream import NetworkStream, Sequences, Streaming
from nnx.inference.summary import Text, summary
from nnx.layers.base import Layer, is_within
from nnx.layers.containers import as_layers
from nnx.layers.part import Part
from nnx.losses.base import Loss, as_loss
from nnx.optim.base import Optimizer
from nnx.optim.penalties import L2
from nnx.runtime.compiled import Signature, refuse_capture
from nnx.runtime.network import Network
from nnx.runtime.parts import Slice, as_part
from nnx.runtime.ranks import find_ranks
from nnx.runtime.structure import Structure
from nnx.training.callbacks import as_callbacks
from nnx.training.fit import Fitter
from nnx.training.history import History
from nnx.training.learner import Learner
from nnx.training.prepare import BATCH_SIZE, FitOptions, for_one_step, from_arrays, prepare
from nnx.training.recipe import check_logits, last_if_squashing, read_recipe
from nnx.training.scorer import evaluate
from nnx.training.trainer import Trainer
from nnx.validate import check_kind, read_dtype, read_seed, row_shape


class Model:
    """A network that can be trained, asked for predictions and saved.

    `layers` is a list of layers, and may hold built models, which bring copies of their weights.
    `model[a:b]` is a new model of those layers, with such copies and no loss.

    `loss` is a `Loss` or a function `(xp, output, target)`. It and `optimizer` may be left out for
    inference. `penalty` adds to the training loss.
    `metrics` are names or functions to track while training; without them, `evaluate` and
    validation report those that suit the loss. `classes` lists the labels, which is only needed if
    they are not 0, 1, 2, ... and the first data lacks some of them. `standardize_targets` trains on
    targets of mean 0 and variance 1, and still predicts in their own units.

    `backend` is a name or an Array API namespace, and further keywords, such as `threads=` or
    `precision=`, are its options. `seed` fixes the first weights, the order of the rows and all
    random layers. `compile=False` runs one array operation at a time. Weights are made from
    `input_shape`, the shape of one row, or else from the first data. With `comm`, an mpi4py
    communicator, its ranks train one model together.
    """

    def __init__(
        self,
        layers: Any,
        *,
        loss: Any = None,
        optimizer: Optimizer | None = None,
        penalty: L2 | None = None,
        metrics: Any = None,
        classes: Any = None,
        standardize_targets: bool = False,
        backend: Any = "numpy",
        dtype: Any = "float32",
        seed: int | None = None,
        compile: bool = True,
        input_shape: Shape | int | None = None,
        comm: Any = None,
        **options: Any,
    ) -> None:
        ranks = find_ranks(comm)
        with ranks.propagate_errors():
            _check_spelling(options)
            loss = as_loss(loss)
            layers, recipe = as_layers(layers), read_recipe(loss, optimizer, penalty, metrics)
            check_logits(loss, last_if_squashing(layers))
            if standardize_targets and loss is not None and "accuracy" in loss.metrics:
                raise InputError("standardize_targets: is for regression; leave it out for classes")
            schema = {"x": Field(), "y": Field(classes=read_classes(classes))}
            device = find_backend(backend, **options)
            seed = ranks.gather("seeds", read_seed(seed))[0]
            device, group = ranks.join(device)
            self.network = network = Network(
                layers, read_dtype(dtype), bool(standardize_targets), device, seed, bool(compile)
            )
            self.reader = Reader(network, loss, schema)
            self.learner = Learner(network, replace(recipe, group=group), ranks)
            self.fitter = Fitter(self.learner)
            self._outputs, self._jacobian = Outputs(self.reader), jacobian_function(network)
            self._activations, self._streaming = Activations(self.reader), Streaming(network)
            self._generator = Generator(self._streaming)
            self.notes: dict[str, float] = {}
            """Numbers of your own, which are saved with the model."""
            if input_shape is not None:
                self.build(input_shape)
            ranks.gather("a new model")

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.network.layers

    @property
    def loss(self) -> Loss | None:
        return self.learner.recipe.loss

    @property
    def metrics(self) -> tuple[Any, ...] | None:
        return self.learner.recipe.given_metrics

    @property
    def backend(self) -> Backend:
        return self.network.backend

    @property
    def dtype(self) -> str:
        return self.network.dtype

    @property
    def input_shape(self) -> Shape | None:
        """The shape of the rows that the weights were made for."""
        built = self.network.built
        return None if built is None else built.row_shape

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The label of each class, unless the labels are 0, 1, 2, ..."""
        return self.reader.schema["y"].classes

    @property
    def epoch(self) -> int:
        """How many epochs have been trained and scored, over all calls of `fit`."""
        return self.network.variables.progress.epoch

    @property
    def history(self) -> History:
        """The scores of the last call of `fit`, even if an error ended it."""
        return self.fitter.history

    @property
    def is_main(self) -> bool:
        """False on every rank of `comm` but the first."""
        return self.learner.ranks.rank == 0

    @property
    def optimizer(self) -> Optimizer | None:
        """May be replaced. One of the same kind goes on with the old one's moments."""
        return self.learner.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        check_kind("optimizer", optimizer or "None", Optimizer, "Adam()")
        if optimizer != self.optimizer:
            self._note_change()
        self.learner.use(optimizer)

    @property
    def lr(self) -> float:
        """The learning rate, before any schedule. Setting it compiles and resets nothing."""
        return self.network.variables.progress.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._need("lr", "optimizer")
        lr = replace(self.optimizer, lr=lr).lr  # type: ignore[type-var, union-attr]
        if lr != self.lr:
            self._note_change()
        self.learner.set_lr(lr)

    @property
    def frozen(self) -> tuple[str, ...]:
        return self.learner.recipe.frozen

    def freeze(self, *paths: str | int) -> None:
        """Stop training the layers or weights at these paths, such as `0` or `"2.bias"`.

        A frozen layer acts as in evaluation, so a BatchNorm keeps its statistics.
        """
        roots = read_paths("freeze", self.network, paths)
        self.learner.freeze(tuple(sorted({*self.frozen, *roots})))

    def unfreeze(self, *paths: str | int) -> None:
        """Train these layers or weights again; with no paths, all of them."""
        roots = read_paths("unfreeze", self.network, paths) if paths else self.frozen
        kept = tuple(path for path in self.frozen if not is_within(path, roots))
        if any(is_within(root, kept) for root in roots):
            raise InputError(f"unfreeze: {kept} were frozen whole; unfreeze those, and freeze less")
        self.learner.freeze(kept)

    def build(self, input_shape: Shape | int) -> "Model":
        """Make the weights for rows of this shape, unless they exist. Returns the model."""
        self.network.build(self.network.structure(row_shape(input_shape)))
        return self

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation_split: float | None = None,
        validation_tail: bool = False,
        validation_data: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        callbacks: Any = None,
        progress: bool | None = None,
        sharded: bool | None = None,
    ) -> History:
        """Train for `epochs` more epochs, in batches of `batch_size` rows (32 by default).

        Without `y`, `x` is an iterable of batches `(x, y)` or `(x, y, sample_weight)`, or a
        function that returns one. `validation_split` holds out that share of the rows: a seeded
        choice, stratified for classes, or with `validation_tail` the last ones. `class_weight` is
        a dict by label, or `"balanced"`. `progress` defaults to a bar on a terminal or in a
        notebook. `sharded` says whether each rank of `comm` brings rows of its own; by default
        that is so if their rows differ.
        """
        with self.learner.ranks.propagate_errors():
            self._need("fit", "loss", "optimizer")
            options = FitOptions(
                epochs,
                batch_size,
                shuffle,
                validation_split,
                validation_tail,
                class_weight,
                sharded,
            )
            checked = as_callbacks(callbacks)
            data = Data(x, y, sample_weight)
            fit_data = prepare(self.learner, self.reader, data, validation_data, options)
            return self.fitter.fit(self, fit_data, options.epochs, checked, progress)

    def trainer(
        self,
        x: Any,
        y: Any,
        *,
        batch_size: int = BATCH_SIZE,
        sample_weight: Any = None,
        divisors: Any = None,
    ) -> Trainer:
        """For a loop of your own: `trainer.epoch(order=None)` runs an epoch, and returns scores.

        With `divisors`, one for each row, a batch's weighted loss is divided by their sum.
        """
        with self.learner.ranks.propagate_errors():
            self._need("trainer", "loss", "optimizer")
            data, options = Data(x, y, sample_weight), FitOptions(batch_size=batch_size)
            fit_data = from_arrays(self.learner, self.reader, data, None, options, divisors)
        return Trainer(self.learner, fit_data.source)

    def train_step(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        """One update on this batch. Returns the loss before the update."""
        return self._train_step(Data(x, y, sample_weight))

    def _train_step(self, data: Data, sequences: Sequences | None = None) -> float:
        with self.learner.ranks.propagate_errors():
            self._need("train_step", "loss", "optimizer")
            examples = for_one_step(self.learner, self.reader, data)
            self._note_change()
            if sequences is None:
                return self.learner.train_step(examples)[0]
            steps = sequences.check_and_upload(examples.fields["x"]).shape[1]
            loss, carry = self.learner.train_step(examples, sequences.carry, sequences.context)
            sequences.set_carry(carry, steps)
            return loss

    def gradients(
        self, x: Any, y: Any, sample_weight: Any = None
    ) -> tuple[float, dict[str, np.ndarray]]:
        """The loss that `train_step` would see, and its gradient by path. Nothing changes."""
        return self.learner.gradients(self._examples("gradients", Data(x, y, sample_weight)))

    def evaluate(self, x: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        """The loss, without any penalty, and the metrics, in evaluation mode."""
        return evaluate(self.learner, self._examples("evaluate", Data(x, y, sample_weight)))

    def __call__(self, x: Any) -> Array:
        """The raw outputs, such as logits, in evaluation mode."""
        refuse_capture()
        return self._outputs(x)

    def predict(self, x: Any) -> Array:
        """What the loss implies: labels, 0 or 1, or values, shaped as the training targets were."""
        loss, classes = self.reader.loss, self.reader.schema["y"].classes
        predicted = self._finished(x, loss.predict if loss else None)
        return decode(self.backend, predicted, classes) if loss and classes else predicted

    def predict_proba(self, x: Any) -> Array:
        """The probability of each class or, for BinaryCrossEntropy, that of the second."""
        self._need("predict_proba", "loss")
        return self._finished(x, self.loss.probabilities if self.loss else None)

    def activations(self, x: Any, path: str | int) -> Array:
        """The output of the layer at `path`, such as `1` or `"2.0"`, in evaluation mode."""
        refuse_capture()
        return self._activations(x, str(path))

    def __getitem__(self, layers: slice) -> "Model":
        """A model of these layers, with copies of their weights, and no loss or optimizer."""
        refuse_capture()
        chosen, network = Slice(self.network, layers), self.network
        part = Model(
            chosen.layers,
            standardize_targets=chosen.scales_targets,
            backend=self.backend,
            dtype=self.dtype,
            seed=network.seed,
            compile=network.compile,
        )
        chosen.copy_into(part.network)
        if chosen.start == 0:
            part.reader.schema = {**part.reader.schema, "x": self.reader.schema["x"]}
        return part

    __iter__ = None  # or Python would iterate with `__getitem__`

    def as_layer(self) -> Part:
        """The layers as one, with copies of their weights. A model in a list stands for this."""
        refuse_capture()
        return as_part(self.network)

    def stream(self, context: int | None = None) -> "Stream":
        """A callable that takes sequences piece by piece, and carries the layers' state along.

        Attention keeps keys and values for `context` steps, by default a `PositionEmbedding`'s.
        """
        return Stream(self, context)

    def generate(
        self,
        prompt: Any,
        length: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        stop: int | None = None,
        context: int | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Up to `length` ids that follow the ids of `prompt`, which is (time,) or (rows, time).

        Each is drawn from the softmax of the `top_k` largest logits over `temperature`; 0 takes
        the largest. A row that draws `stop` repeats it until all have. The model sees the last
        `context` ids: by default as many as its `PositionEmbedding` allows, or else all.
        """
        settings = Generation(length, temperature, top_k, stop, context)
        return self._generator.generate(prompt, settings, seed, self.classes is not None)

    def _finished(self, x: Any, finish: Finish) -> Array:
        refuse_capture()
        y = self._outputs(x, finish)
        is_flat = self.reader.schema["y"].flat and y.ndim > 1 and y.shape[-1] == 1
        return y[..., 0] if is_flat else y

    def predictor(self) -> "Predictor":
        """A frozen, thread-safe, picklable callable that gives raw outputs in microseconds."""
        return Predictor(self)

    def jacobian(self, x: Any) -> Array:
        """The derivative of each raw output by each input: (rows, outputs, inputs).

        One row with no batch axis gives (outputs, inputs), as SciPy's `jac=` wants.
        """
        refuse_capture()
        rows, single = self.reader.row_or_rows(x)
        rows, structure = self.reader.inputs(rows)
        result = self._jacobian(rows, structure)
        return result[0, ...] if single else result

    def _examples(self, call: str, data: Data) -> Examples:
        self._need(call, "loss")
        examples = self.reader.examples(data, trains=False)
        self.network.build(examples.structure)
        return examples

    def _note_change(self) -> None:
        refuse_capture()
        self.fitter.note_change()

    def _need(self, call: str, *parts: str) -> None:
        refuse_capture()
        for part in parts:
            if getattr(self.learner.recipe, part) is None:
                raise InputError(f"{call}: the model has no {part}; pass Model(..., {part}=...)")

    def get_weights(self) -> dict[str, np.ndarray]:
        """Copies of the parameters and of layer state, by path, such as `"0.weight"`."""
        refuse_capture()
        return self.network.get_weights()

    def set_weights(self, weights: Mapping[str, Any], *, partial: bool = False) -> None:
        """Take the values of a dict like that of `get_weights`; with `partial`, of some of it."""
        values = read_weights(self.network, weights, partial)
        self._note_change()
        self.network.set_weights(values)

    def summary(self) -> str:
        """A table of the layers, with their output shapes and parameter counts."""
        return summary(self.network, self.frozen)

    def explain(self, batch_size: int = BATCH_SIZE, *, training: bool = True) -> str:
        """The graph, plan and generated code of a training step, or else of a prediction."""
        rows, structure = (
            FitOptions(batch_size=batch_size).batch_size or BATCH_SIZE,
            self.network.need_built(),
        )
        if training and self.loss is not None and self.optimizer is not None:
            return Text(self.learner.program(rows).explain())
        x = Spec((rows, *structure.row_shape), structure.input_dtype(self.dtype))
        return Text(self._outputs.function.compiled.program(Signature({"x": x}, True)).explain())

    def save(self, path: PathLike) -> None:
        """Write one file from which `nnx.load` can predict and train on. Only rank 0 writes.

        A signal handler or another thread may call this while the model trains.
        """
        saving.save(path, self.learner, self.reader, self.notes)

    def to(self, backend: Any, **options: Any) -> "Model":
        """A copy of the model, with its training state, on another backend."""
        where = {"compile": self.network.compile, "comm": self.learner.ranks.communicator}
        return from_state(state_of(self), type(self), backend=backend, **where | options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self.to(self.backend, comm=None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (state_of(self), type(self), self.backend, self.network.compile)

    def __repr__(self) -> str:
        return (
            f"Model({list(self.layers)}, loss={self.loss}, optimizer={self.optimizer}, "
            f"backend={self.backend.name!r}, dtype={self.dtype!r})"
        )


class Predictor(NetworkPredictor):
    """A frozen copy of a model, for calls in a tight loop. Made by `model.predictor()`.

    Many threads may call it at once, and it can be pickled. It does not search its input for NaN
    or infinity, which pass through as they do in NumPy.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(copy.copy(model.network), model.reader.schema)


class Stream(NetworkStream):
    """Each call takes the next steps (rows, time, ...) of the same sequences. See `Model.stream`.

    The stream holds the recurrent states, keys and values, and positions; the model holds only
    weights. So a model can serve many streams, and calling it directly disturbs none of them.
    """

    def __init__(self, model: Model, context: int | None = None) -> None:
        super().__init__(model._streaming, model.reader, model._train_step, context)


def _check_spelling(options: Mapping[str, Any]) -> None:
    """Unknown keywords go to the backend, which could not tell a typing mistake."""
    keywords = inspect.signature(Model).parameters.keys() - {"options"} if options else set()
    for name in options:
        close = difflib.get_close_matches(name, keywords, 1, 0.75)
        if close:
            raise InputError(f"Model: has no argument {name!r}; did you mean {close[0]!r}?")


def state_of(model: Model) -> ModelState:
    """Copies of everything that is needed to predict, and to go on training exactly."""
    return capture(model.learner, model.reader, model.notes)


def from_state(state: ModelState, kind: type[Model] = Model, **where: Any) -> Model:
    """The model that `state` describes. `where` is `backend`, `compile`, `comm` and options."""
    model = _unbuilt(kind, state, where)
    return _restored(model, state, check_state(model.learner, state))


def _unbuilt(kind: type[Model], state: ModelState, where: Mapping[str, Any]) -> Model:
    fixed = sorted(where.keys() & {*state.settings, "classes"})
    if fixed:
        raise InputError(f"{fixed[0]}: is part of the model; make a new Model, and use set_weights")
    settings: dict[str, Any] = state.settings | {"input_shape": None}
    return kind(**settings, **where)


def _restored(model: Model, state: ModelState, structure: Structure | None) -> Model:
    restore(model.learner, model.reader, state, structure)
    model.notes = dict(state.progress["notes"])
    return model


def _unpickle(state: ModelState, kind: type[Model], backend: Backend, compile: bool) -> Model:
    return from_state(state, kind, backend=backend, compile=compile)


def load(
    path: PathLike,
    backend: Any = "numpy",
    *,
    custom: Custom = (),
    compile: bool | None = None,
    comm: Any = None,
    max_values: int = MAX_VALUES,
    **options: Any,
) -> Model:
    """The model that `Model.save` wrote, ready to predict or to go on training exactly.

    Nothing that the file names is imported, so custom classes and functions must be in `custom`,
    a list or a dict by name, or have been through `nnx.register`. `backend`, `comm` and further
    keywords are those of `Model`; so is `compile`, which defaults to the saved model's. A model
    that computes more than `max_values` values in one array, from two rows, is refused.
    """
    with saving.opened(path, custom) as saved:
        compile = saved.compile if compile is None else compile
        where = {"backend": backend, "compile": compile, "comm": comm} | options
        model = _unbuilt(Model, saved.outline, where)
        structure = check_state(model.learner, saved.outline, max_values)
        return _restored(model, saved.read(), structure)


def export_onnx(model: Model, path: PathLike, *, input_shape: Shape | int | None = None) -> None:
    """Write `model(x)`, the raw outputs in evaluation mode, as an ONNX file. Needs `onnx`.

    The file's `"input"` has any number of rows of `input_shape`, by default the model's own. It is
    int64 for ids, float64 where a `Standardize` needs it, and otherwise has the model's dtype.
    Custom layers need nothing extra.
    """
    write_onnx(model.network, path, None if input_shape is None else row_shape(input_shape))
