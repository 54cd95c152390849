"""What training adds to a network: a recipe, its compiled steps, and the optimizer's state."""

import math
import re
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from nnx.arrays import ANY_ROWS, Array, Arrays, Namespace, Spec
from nnx.backend import Program, Run
from nnx.compiler.caching import cached_property
from nnx.data.feed import upload
from nnx.data.labels import usual_targets
from nnx.data.reader import Examples
from nnx.errors import DivergenceError, InputError
from nnx.layers.base import is_within
from nnx.losses.metrics import Metric, TotalsLayout, with_added_losses
from nnx.optim.base import Optimizer, first_state, own_counters, state_specs
from nnx.runtime.compiled import Cache, Compiled, Results, Signature, specs_of
from nnx.runtime.network import Network, carry_inputs
from nnx.runtime.ranks import Ranks
from nnx.runtime.structure import Structure
from nnx.runtime.variables import LEARNED, WEIGHTS, Groups
from nnx.signals import signals_held
from nnx.training import step
from nnx.training.proofs import scores_rows_apart
from nnx.training.recipe import Recipe

REMEDY = (
    "Try a lower learning rate, clip_norm= on the optimizer, and inputs and targets of size "
    "about 1 (a Standardize layer, standardize_targets=True)"
)

COUNTERS = ("step", "schedule_start", "batch", "order_start", "first_row")


class Steps:
    """The compiled steps of one recipe, and what has been learnt about them."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        def compiled(
            function: Callable[..., Results], groups: tuple[str, ...], recipe: Recipe = recipe
        ) -> Compiled:
            def with_recipe(xp: Namespace, *arguments: Any) -> Results:
                return function(xp, *arguments, network.need_built().forward, recipe)

            return network.compiled(with_recipe, groups)

        self.on_tables = compiled(step.table_step, Groups._fields)
        self.on_batch = compiled(step.epoch_step, Groups._fields)
        self.single = compiled(step.single_step, Groups._fields)
        self.gradients = compiled(
            step.gradient_step, (*WEIGHTS, "loop"), replace(recipe, group=None)
        )
        self.scores = compiled(step.score_step, WEIGHTS)
        self.steps_per_call: dict[Hashable, int] = {}
        """By the shape of a batch, how many steps to take in one call."""
        self.rows_apart: dict[Hashable, bool] = {}
        self.scorers = Cache()
        self._network, self._frozen = network, recipe.frozen

    @cached_property
    def trained_paths(self) -> list[str]:
        paths = self._network.variables.arrays().params
        return [path for path in paths if not is_within(path, self._frozen)]


class Learner:
    """Adds the `optimizer` and `loop` variables to a network, and runs steps on them."""

    def __init__(self, network: Network, recipe: Recipe, ranks: Ranks) -> None:
        self.network, self.variables, self.ranks = network, network.variables, ranks
        self.recipe, self.steps = recipe, Steps(network, recipe)
        self.finite_check = network.compiled(step.finite_check, LEARNED)
        self.runs = 0
        """Counts the calls of programs that train."""
        self.finite_checks = 0
        self.totals_layout = TotalsLayout((), 1)
        """The layout of the variable `loop/totals`."""
        self._ready_for: Hashable = None
        self._placed: Hashable = None
        seed = np.random.SeedSequence(network.seed).generate_state(2).view(np.int32)
        strength = recipe.penalty.strength if recipe.penalty else 0
        loop = {"seed": seed, "penalty": np.array(strength, network.dtype), "totals": np.zeros(2)}
        self.variables.write(Groups(loop=loop | counters(**dict.fromkeys(COUNTERS, 0))))
        self.set_lr(recipe.optimizer.lr if recipe.optimizer else 0.0)

    @property
    def optimizer(self) -> Optimizer | None:
        """With the current learning rate."""
        optimizer, lr = self.recipe.optimizer, self.variables.progress.lr
        return optimizer if optimizer is None or optimizer.lr == lr else replace(optimizer, lr=lr)

    @property
    def has_optimizer_state(self) -> bool:
        return bool(self.variables.flat(("optimizer",)))

    def set_lr(self, lr: float) -> None:
        self.variables.update(Groups(loop={"lr": np.array(lr, self.network.dtype)}), lr=lr)

    def freeze(self, paths: tuple[str, ...]) -> None:
        """Train all weights but those at `paths`."""
        self._change(frozen=paths)
        if self.has_optimizer_state and self.recipe.optimizer is not None:
            # A weight that starts late would otherwise skip Adam's bias correction.
            state = self.variables.arrays().optimizer
            copies = own_counters(self.recipe.optimizer, self._frozen_params())
            new = {own: state[name] for own, name in copies.items() if own not in state}
            self.variables.write(Groups(optimizer=new))

    def use(self, optimizer: Optimizer) -> None:
        """Switch optimizers. One of the same kind keeps the moments; a new schedule starts at 0."""
        old, variables = self.recipe.optimizer, self.variables
        with variables.lock, signals_held():  # or a save could mix the two optimizers
            state = variables.arrays().optimizer
            if state and not self._can_keep(state, old, optimizer):
                variables.write(remove=Groups(optimizer=state))
            if old is None or optimizer.schedule != old.schedule:
                variables.write(Groups(loop={"schedule_start": variables.loop("step")}))
            if old is None or replace(old, lr=optimizer.lr) != optimizer:
                self._change(optimizer=optimizer)
            self.set_lr(optimizer.lr)

    def ignore_added_losses(self) -> None:
        """Train on the loss of the outputs alone. This is not saved."""
        self._change(trains_added_losses=False)

    def _change(self, **changes: Any) -> None:
        self.recipe = replace(self.recipe, **changes)
        self.steps = Steps(self.network, self.recipe)

    def _can_keep(self, state: Arrays, old: Optimizer | None, new: Optimizer) -> bool:
        return type(old) is type(new) and self.optimizer_specs(new, state).keys() == state.keys()

    def optimizer_specs(self, optimizer: Optimizer, names: Collection[str] = ()) -> dict[str, Spec]:
        """Of the state that `optimizer` would have, with the weights' own counters in `names`."""
        params = self.network.weight_specs(self.network.need_built()).params
        return state_specs(optimizer, params, names)

    def _frozen_params(self) -> list[str]:
        paths = self.variables.arrays().params
        return [path for path in paths if is_within(path, self.recipe.frozen)]

    def allows_fillers(self, examples: Examples) -> bool:
        """Whether the loss and the metrics allow fillers in a batch of these examples."""
        y, known = examples.fields["y"], self.steps.rows_apart
        key = examples.structure.output_shape, y.shape[1:], y.dtype
        if key not in known:
            metrics = (*self.recipe.metrics, *self.recipe.test_metrics)
            specs = Spec(key[0], self.network.dtype), Spec(y.shape[1:], y.dtype.name)
            known[key] = scores_rows_apart(self.recipe.loss, metrics, *specs)
        return known[key] and examples.structure.separate_losses

    def layout(self, metrics: tuple[Metric, ...], structure: Structure) -> TotalsLayout:
        """Of the totals of the loss, the losses that the layers add, and these metrics."""
        added = self.network.need_built().forward.losses
        return TotalsLayout(with_added_losses(metrics, added), structure.outputs)

    def prepare(self, structure: Structure) -> None:
        """Get ready to train on rows of this structure. All ranks then have the same variables."""
        variables = self.variables
        if not self.ranks.any("changes", self._setup(structure) != self._ready_for):
            return
        params, recipe = variables.arrays().params, self.recipe
        if not self.steps.trained_paths:
            raise InputError(
                "there are no weights to train; add a layer with some, or unfreeze one"
            )
        assert recipe.optimizer is not None
        if not self.has_optimizer_state and self.optimizer_specs(recipe.optimizer):
            on_host = {path: self.network.backend.to_numpy(x) for path, x in params.items()}
            first = first_state(recipe.optimizer, on_host, self._frozen_params())
            variables.write(Groups(optimizer=first))
        self.totals_layout = self.layout(recipe.metrics, structure)
        if variables.arrays().loop["totals"].shape != (self.totals_layout.size,):
            totals = Groups(loop={"totals": np.zeros(self.totals_layout.size)})
            variables.write(totals, remove=totals)
        if self.ranks.size > 1:
            self._sync_ranks()
        self._ready_for = self._setup(structure)

    def _setup(self, structure: Structure) -> Hashable:
        """What `prepare` depends on. A new rate matters only because ranks must share it."""
        lr = self.variables.progress.lr if self.ranks.size > 1 else None
        return structure.outputs, self.steps, self.variables.edits, lr

    def _sync_ranks(self) -> None:
        """Check that the ranks' models match, and take rank 0's variables."""
        network, variables, recipe = self.network, self.variables, self.recipe
        arrays = dict(sorted(variables.flat().items()))
        settings = {
            "layers": network.layers,
            "dtype": network.dtype,
            "standardize_targets": network.scales_targets,
            "shapes": specs_of(network.backend.xp, arrays),
            "loss": recipe.loss,
            "optimizer": recipe.optimizer and replace(recipe.optimizer, lr=0.0),
            "penalty": recipe.penalty,
            "metrics": [metric.name for metric in recipe.metrics],
            "frozen": recipe.frozen,
        }
        texts = {name: re.sub(r" at 0x\w+", "", repr(x)) for name, x in settings.items()}
        self.ranks.check_same("models", texts)
        del arrays["loop/totals"]  # each rank has the metrics of its own rows
        values = {
            name: self.ranks.broadcast(network.backend.to_numpy(x)) for name, x in arrays.items()
        }
        mine = variables.progress
        shared = {
            name: getattr(mine, name) for name in ("epoch", "source", "exhausted", "lr", "weights")
        }
        variables.update(Groups.from_flat(values), **self.ranks.gather("progress", shared)[0])

    def run(self, run: Run, inputs: Collection[Array], repeat: int = 1) -> tuple[Array, ...]:
        """Take steps that change the variables."""
        variables = self.variables
        if variables.readers:
            variables.let_readers_in()
        with variables.lock:
            self.runs += 1
            if self.ranks.size > 1:
                with self.ranks.abort_on_error():
                    return run(*inputs, repeat=repeat)
            # Without a keyword, a small step is called with no Python in between.
            return run(*inputs) if repeat == 1 else run(*inputs, repeat=repeat)

    def place_rows(self, order_start: int, first_row: int) -> None:
        """Tell the steps which batch their order begins with, and their first row's place in it."""
        placed = order_start, first_row, self.variables.edits
        if placed != self._placed:
            self._placed = None  # in case of Ctrl-C
            self.variables.write(
                Groups(loop=counters(order_start=order_start, first_row=first_row))
            )
            self._placed = placed

    def batch_inputs(self, examples: Examples) -> Arrays:
        """The fields on the device, for a batch that is made of the examples of all the ranks."""
        if self.ranks.size > 1:
            earlier = self.ranks.gather("a batch", examples.rows)[: self.ranks.rank]
            self.place_rows(0, sum(earlier))
        return self._upload(examples)

    def _upload(self, examples: Examples) -> Arrays:
        return {name: upload(self.network.backend, x) for name, x in examples.fields.items()}

    def forget_report(self) -> None:
        """Call when the weights change, after which their last scores are of no use."""
        if self.variables.progress.report is not None:
            self.variables.update(report=None)

    def train_step(
        self, examples: Examples, carry: Arrays | None = None, max_steps: int | None = None
    ) -> tuple[float, Arrays]:
        """One update. Returns the loss before it and, for a stream's `carry`, the new one."""
        with self.variables.training_lock:
            self.prepare(examples.structure)
            inputs = self.batch_inputs(examples)
            if carry:
                inputs |= carry_inputs(carry)
            run = self.steps.single.run_on(inputs, max_steps, carry is not None)
            result, *new_carry = self.run(run, inputs.values())
        loss = float(result)
        if not math.isfinite(loss):
            raise DivergenceError(
                f"training diverged: the loss is {loss} at step {self.variables.loop('step') + 1}, "
                f"which was not taken. {REMEDY}"
            )
        return loss, dict(zip(carry, new_carry, strict=True)) if carry else {}

    def gradients(self, examples: Examples) -> tuple[float, Arrays]:
        backend, paths = self.network.backend, self.steps.trained_paths
        loss, *grads = self.steps.gradients(self._upload(examples))
        if not backend.owns(examples.fields["x"]):
            grads = [backend.to_numpy(grad) for grad in grads]
        return float(loss), dict(zip(paths, grads, strict=True))

    def program(self, batch_size: int) -> Program:
        """The step that `fit` would run on rows like those that the weights were made for."""
        network, recipe, structure = self.network, self.recipe, self.network.need_built()
        assert recipe.optimizer is not None
        state = Groups.from_flat(specs_of(network.backend.xp, self.variables.flat()))
        if not self.has_optimizer_state:
            state.optimizer.update(self.optimizer_specs(recipe.optimizer))
        size = self.layout(recipe.metrics, structure).size
        state.loop["totals"] = Spec((size,), network.wide)
        y = usual_targets(recipe.loss, structure.output_shape, network.dtype)
        inputs = {
            "x": Spec((ANY_ROWS, *structure.row_shape), structure.input_dtype(network.dtype)),
            "y": Spec((ANY_ROWS, *y.shape), y.dtype),
            "order": Spec((ANY_ROWS,), "int32"),
        }
        return self.steps.on_tables.program(Signature(inputs, batch_size, False), state.flat())


def counters(**values: int) -> Arrays:
    return {name: np.array(value, np.int64) for name, value in values.items()}
