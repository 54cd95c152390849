"""What nnx needs from a device, the eager way to provide it, and how backends are found."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Spec, Step, dtype_name
from nnx.errors import BackendError

BUILT_IN = {"numpy": "nnx_numpy", "cupy": "nnx_cupy"}
ENTRY_POINT_GROUP = "nnx.backends"


class Run(Protocol):
    """A program tied to its state."""

    def __call__(self, *inputs: Array, repeat: int = 1) -> tuple[Array, ...]:
        """Take `repeat` steps and return the last one's outputs, as fresh arrays.

        `inputs` are those that were not fixed by `bind`, in the order given to `compile`.
        A step that changes no state may be run from many threads at once.
        """


class Program(Protocol):
    """A step, made ready for given shapes and dtypes."""

    def bind(self, state: Arrays, fixed: Arrays) -> Run:
        """Tie the program to `state`, which it advances, and to inputs that stay the same.

        Compiled code keeps the addresses of these arrays, so make state with
        `Backend.variable`, and change either dict only through `Backend.assign`.
        """

    def explain(self) -> str:
        """What will run, as text."""


@dataclass(frozen=True)
class EagerProgram:
    """Runs a step one array operation at a time. This is the reference for compiled programs.

    It replaces the arrays of its state, so it cannot share a state with a compiled program.
    """

    backend: "Backend"
    step: Step
    input_names: tuple[str, ...]

    def bind(self, state: Arrays, fixed: Arrays) -> Run:
        names = [name for name in self.input_names if name not in fixed]
        xp, copy = self.backend.xp, self.backend.copy

        def run(*inputs: Array, repeat: int = 1) -> tuple[Array, ...]:
            given = fixed | dict(zip(names, inputs, strict=True))
            outputs: tuple[Array, ...] = ()
            # As on a GPU or in compiled code, overflow shows in the values, not as a warning.
            with np.errstate(all="ignore"):
                for _ in range(repeat):
                    changed, outputs = self.step(xp, state, given)
                    outputs = tuple(xp.asarray(output, copy=True) for output in outputs)
                    # In one call, so that no signal handler sees half a step.
                    state.update({name: copy(x) for name, x in changed.items()})
            return outputs

        return run

    def explain(self) -> str:
        return "Runs eagerly, one array operation at a time: there is no graph or generated code."


@dataclass(frozen=True, eq=False)
class MpiGroup:
    """Sums a host array in place over the ranks of an mpi4py communicator."""

    comm: Any

    def __call__(self, buffer: Array) -> None:
        from mpi4py import MPI

        self.comm.Allreduce(MPI.IN_PLACE, buffer)


class Backend:
    """Any Array API namespace, run eagerly. A backend with a compiler overrides `compile`."""

    on_host = False
    """Whether its arrays are NumPy's."""
    table_bytes: int | None = None
    """The most training data to keep on the device. More is streamed. None is no limit."""
    chunk_values = 1 << 19
    """About how many values one layer should give at a time in prediction, to stay in cache."""
    chunk_bytes = 1 << 27
    """The most scratch memory that prediction should plan for, unless one row needs more."""

    def __init__(self, xp: Namespace, device: Any = None, name: str | None = None) -> None:
        self.xp = xp
        self.device = device
        self.name = name or xp.__name__
        self.options: dict[str, Any] = {}
        """Those that it was found with."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_again, (self.name, self.options)

    @property
    def compiles(self) -> bool:
        """Whether `compile` does more than `eager`."""
        return type(self).compile is not Backend.compile

    def asarray(self, values: Array) -> Array:
        """`values` on the device, C-contiguous. May share memory with `values`."""
        if isinstance(values, np.ndarray | np.generic):
            values = np.require(np.asarray(values), requirements=("C", "A", "W"))
        return self.xp.asarray(values, device=self.device)

    def variable(self, values: Array) -> Array:
        """A copy of `values` on the device, fit to be a program's state."""
        return self.xp.asarray(self.asarray(values), copy=True)

    def copy(self, array: Array) -> Array:
        """As `variable`, for an array on the device that no compiled program will be bound to."""
        return self.variable(array)

    def assign(self, arrays: Arrays, name: str, values: Array) -> None:
        """Give `arrays[name]` new values of the same shape and dtype; bound programs see them."""
        arrays[name] = self.variable(values)

    def to_numpy(self, array: Array) -> np.ndarray:
        """A copy of `array` on the host."""
        return np.array(np.from_dlpack(self.xp.asarray(array), device="cpu"))

    def owns(self, values: Any) -> bool:
        """Whether `values` is an array on this backend's device rather than host data."""
        return not isinstance(values, np.ndarray) and isinstance(values, type(self.xp.empty(0)))

    def spec(self, array: Array) -> Spec:
        return Spec(tuple(array.shape), dtype_name(self.xp, array.dtype))

    def active(self) -> AbstractContextManager[Any]:
        """The context for work on this backend's arrays outside a program."""
        return nullcontext()

    def for_rank(self, local_rank: int, local_size: int) -> "Backend":
        """The backend for one of `local_size` processes that share this host."""
        return self

    def process_group(self, comm: Any) -> Callable[[Array], None]:
        """The `group` for `all_reduce` over the ranks of an mpi4py communicator."""
        return MpiGroup(comm)

    def synchronize(self) -> None:
        """Wait for the work that is queued on the device."""

    def describe(self) -> str:
        """The device and library versions, in a line."""
        return self.name

    def eager(self, step: Step, state: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> Program:
        """`step` as a program that runs one array operation at a time."""
        return EagerProgram(self, step, tuple(inputs))

    def compile(self, step: Step, state: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> Program:
        """`step` as the fastest program that this backend can make of it."""
        return self.eager(step, state, inputs)


def backend_modules() -> dict[str, str]:
    """The module that provides each named backend, third parties' included."""
    from importlib.metadata import entry_points

    return {point.name: point.module for point in entry_points(group=ENTRY_POINT_GROUP)} | BUILT_IN


def find_backend(backend: str | Backend | Namespace, **options: Any) -> Backend:
    """The backend for a name such as `"numpy"` or `"cupy:1"`, or for an Array API namespace.

    A named backend is a module with a function `create(device: str | None, **options)`.
    """
    if isinstance(backend, str):
        name, _, device = backend.partition(":")
        # Scanning entry points takes longer than importing nnx, so built-in names skip it.
        module = BUILT_IN.get(name) or backend_modules().get(name)
        if module is None:
            raise BackendError(
                f"backend: no backend is named {name!r}; "
                f"use one of {sorted(backend_modules())} or pass an Array API namespace"
            )
        created = importlib.import_module(module).create(device or None, **options)
        created.name, created.options = backend, options
        return created
    if getattr(backend, "__name__", None) in BUILT_IN:
        return find_backend(backend.__name__, **options)  # type: ignore[union-attr]
    if options:
        raise BackendError(f"backend: {sorted(options)} can only go with a backend's name")
    if isinstance(backend, Backend):
        return backend
    if not hasattr(backend, "asarray"):
        raise BackendError(
            f"backend: expected a name such as 'numpy' or an Array API namespace, got {backend!r}"
        )
    from array_api_compat import array_namespace

    return Backend(array_namespace(backend.asarray(0.0)), name=backend.__name__)


def _find_again(name: str, options: dict[str, Any]) -> Backend:
    head = name.partition(":")[0]
    is_named = head in BUILT_IN or head in backend_modules()
    return find_backend(name if is_named else importlib.import_module(name), **options)
