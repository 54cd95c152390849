"""Derives a layer's backward pass, by tracing its call again on placeholders.

Eager and compiled passes both do this, so they get the same gradients. In compiled code the
repeated operations are the same nodes as the first ones, and cost nothing.
"""

from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnx.arrays import Array, Arrays, dtype_name
from nnx.compiler import build
from nnx.compiler import namespace as tracing
from nnx.compiler.derivatives.inner import InnerTrace, or_zeros, untraceable
from nnx.compiler.derivatives.reverse import gradients
from nnx.compiler.graph import Node, node, walk
from nnx.compiler.ops import is_float
from nnx.compiler.traced import Traced, as_node
from nnx.errors import InputError, TraceError
from nnx.kernels.slopes import declare_slopes
from nnx.layers.declarations import Answer, Declarations, Masked, Provenance
from nnx.layers.passes import AddedLoss, Backward, Pass, Snapshot


@dataclass(frozen=True)
class Replay:
    """One call of a layer in the pass `shared`, which was as `before` when the call began."""

    shared: Pass
    before: Snapshot
    inputs: Sequence[Masked]
    call: Callable[[Pass, list[Masked]], Masked]
    """Makes the same call in another pass."""

    def backward(self, dy: Array) -> Any:
        """As a written backward pass. Inner layers that have one of those use it."""
        with InnerTrace(self.shared.xp) as inner:
            traced = self._trace(inner)
            y, params = as_node(traced.output.value), traced.params.lifted
            _check_closed(traced.results(), inner)
            inputs = [as_node(x) for x, _ in traced.inputs]
            sources = [x for x in (*inputs, *map(as_node, params.values())) if is_float(x.dtype)]
            seeds = [(y, inner.lift_like(dy, y)), *traced.loss_seeds()]
            totals = gradients(seeds, sources, traced.written)
            known = dict(zip(sources, totals, strict=True))
            dxs = [traced.input_gradient(x, known.get(x)) for x in inputs]
            derived = [(path, known[as_node(param)]) for path, param in params.items()]
            terms = [*traced.shared.grads.items(), *derived]
            values = inner.results([*dxs, *(term for _, term in terms)])
        for (path, _), grad in zip(terms, values[len(dxs) :], strict=True):
            if grad is not None:
                self.shared.add_grad(path, grad)
        self.shared.reached_losses += traced.shared.reached_losses
        return tuple(values[: len(dxs)]) if len(dxs) > 1 else values[0]

    def forward(self) -> Masked:
        """The output from the graph, for an eager pass in which the layer takes a derivative."""
        shared = self.shared
        with InnerTrace(shared.xp) as inner:
            traced = self._trace(inner)
            after = traced.shared
            changes = [*after.new_state.values(), *after.new_carry.values()]
            added = [loss.values for loss in after.losses]
            y, mask, *values = inner.results([*traced.output, *added, *changes])
        added, values = values[: len(added)], values[len(added) :]
        shared.losses = self.before.losses + tuple(
            AddedLoss(loss.name, loss.path, x) for loss, x in zip(after.losses, added, strict=True)
        )
        shared.new_state = dict(zip(after.new_state, values, strict=False))
        shared.new_carry = dict(zip(after.new_carry, values[len(after.new_state) :], strict=True))
        shared.draws, shared.max_steps = after.draws, after.max_steps
        return Masked(y, mask)

    def _trace(self, inner: InnerTrace) -> "_TracedCall":
        """Compiling checks that a step repeats itself. An eager pass must check this call."""
        if self.shared.xp is tracing:
            return _TracedCall(self, inner)
        first = _TracedCall(self, inner)
        inner.arrays.clear()  # so that the placeholders get the same names again
        second = _TracedCall(self, inner)
        if any(a is not b for a, b in zip(first.results(), second.results(), strict=True)):
            raise TraceError(
                "does something else on each call, such as drawing from np.random, so its "
                "gradient cannot be derived; use scope.normal, scope.uniform and scope.state"
            )
        return second


class _Lifted(UserDict):
    """The variables of the outer pass, each of which gets a placeholder when it is first read."""

    def __init__(self, arrays: Arrays, inner: InnerTrace) -> None:
        self.data, self._inner = arrays, inner
        self.lifted: Arrays = {}

    def __getitem__(self, path: str) -> Array:
        if path not in self.lifted:
            self.lifted[path] = self._inner.lift(self.data[path])
        return self.lifted[path]


class _TracedCall:
    """The call, in a pass of its own that leaves the outer one as it is."""

    def __init__(self, replay: Replay, inner: InnerTrace) -> None:
        outer, before = replay.shared, replay.before
        self._inner, self._outer = inner, outer
        self.written: dict[Node, Callable[[Traced], Any]] = {}
        self.params = _Lifted(outer.params, inner)
        state, carry = (
            None if x is None else _Lifted(x, inner) for x in (outer.state, outer.carry)
        )
        changes: dict[str, Any] = {"params": self.params, "state": state, "carry": carry}
        self.shared = replace(
            outer,
            xp=tracing,
            dtype=getattr(tracing, dtype_name(outer.xp, outer.dtype)),
            wide=getattr(tracing, dtype_name(outer.xp, outer.wide)),
            device=Traced.device,
            key=self._lift(before.key),
            draws=before.draws,
            first_row=self._lift(outer.first_row),
            sum_over_processes=outer.sum_over_processes and self._sum_over_processes,
            observe=None,
            tag=self._tag,
            nesting=build.nesting(),
            provenance=_Repeated(outer.provenance.answers[before.answers :], inner),
            declared=Declarations(has_padding=before.has_padding),
            grads={},
            losses=(),
            loss_gradient=self._lift(outer.loss_gradient),
            reached_losses=(),
            new_state={path: inner.lift(x) for path, x in before.new_state.items()},
            new_carry={path: inner.lift(x) for path, x in before.new_carry.items()},
            **changes,
        )
        masks = {id(mask): self._lift(mask) for _, mask in replay.inputs}  # equal ones stay one
        self.inputs = [Masked(inner.lift(x), masks[id(mask)]) for x, mask in replay.inputs]
        try:
            self.output = replay.call(self.shared, list(self.inputs))
        except (TypeError, AttributeError) as error:
            raise untraceable(
                error, "return (y, backward) with a backward pass of your own"
            ) from error

    def results(self) -> list[Node]:
        """The output, then the added losses."""
        return [as_node(self.output.value), *(as_node(a.values) for a in self.shared.losses)]

    def loss_seeds(self) -> list[tuple[Node, Traced]]:
        """The nodes at which the added losses start the backward pass, with their gradients."""
        shared, seeds = self.shared, []
        if shared.loss_gradient is None:
            return []
        for name, path, values, container in shared.losses:
            if container is None:
                seeds.append((as_node(values), shared.loss_gradient))
                shared.reached_losses += ((path, name),)
            else:  # the container's backward pass must run, even if its output is not used
                seeds.append((as_node(container), or_zeros(None, as_node(container))))
        return seeds

    def input_gradient(self, x: Node, total: Traced | None) -> Traced | None:
        """None for ids, as from an `Embedding`. An input that is merely unused gets zeros."""
        if total is None and (self.shared.declared.lookups or not is_float(x.dtype)):
            return None
        return or_zeros(total, x)

    def _lift(self, value: Any) -> Any:
        return value if isinstance(value, int | None) else self._inner.lift(value)

    def _tag(self, y: Array, inputs: Sequence[Array], backward: Backward) -> Array:
        name = self._inner.depth, len(self.written)
        output = as_node(y)
        tagged = node("tagged", (output, *map(as_node, inputs)), output.shape, output.dtype, name)
        self.written[tagged] = backward if len(inputs) > 1 else lambda dy: [backward(dy)]
        return Traced(tagged)

    def _sum_over_processes(self, x: Array) -> Array:
        function = self._outer.sum_over_processes
        if self._outer.xp is tracing and function is not None:
            return function(x)
        return Traced(node("collective", (x.node,), x.shape, x.node.dtype, function))


class _Repeated(Provenance):
    """Gives the answers that the first call got."""

    def __init__(self, answers: Sequence[Answer], inner: InnerTrace) -> None:
        super().__init__()
        self._inner = inner
        self._waiting: dict[tuple[str, str], deque[Any]] = defaultdict(deque)
        for method, path, value in answers:
            self._waiting[method, path].append(value)

    def _next(self, method: str, path: str, default: Any) -> Any:
        waiting = self._waiting[method, path]
        return waiting.popleft() if waiting else default

    def find_origins(self, path: str, x: Array, candidates: Sequence[Array]) -> Sequence[int]:
        return self._next("origins", path, range(len(candidates)))

    def find_is_read(self, path: str, mask: Array) -> bool:
        return self._next("is_read", path, True)

    def find_exact(self, path: str, x: Array) -> Array:
        exact = self._next("exact", path, None)
        return x if exact is None else declare_slopes(self._inner.lift(exact), (_one,), (x,))


def _one(xp: Any, y: Array, x: Array) -> Array:
    return xp.ones_like(y)


def _check_closed(results: Sequence[Node], inner: InnerTrace) -> None:
    """An array that the layer reaches through a closure would lose its gradient unnoticed."""
    flat = {x for x in walk(results) if x.op != "scan" and not is_float(x.dtype)}
    leaves = (x for x in walk(results, flat) if x.op == "input" and x not in flat)
    if any(x not in inner.arrays for x in leaves):
        raise InputError(
            "uses an array of another layer that it was not given, which would get no gradient; "
            "pass it as a further array, as in scope.call(name, layer, x, array)"
        )
