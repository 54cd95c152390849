"""The one owner of everything about a model that training changes."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple
from weakref import WeakSet

from nnx.arrays import Array, Arrays
from nnx.backend import Backend
from nnx.runtime.progress import Progress
from nnx.signals import signals_held

NOTHING: Any = MappingProxyType({})


class Groups(NamedTuple):
    """Arrays by role. Backends and files see them as one dict, with names such as `"loop/step"`."""

    params: Arrays = NOTHING
    """What the optimizer trains, by path."""
    state: Arrays = NOTHING
    """What layers keep besides, such as running means, by path."""
    optimizer: Arrays = NOTHING
    loop: Arrays = NOTHING
    """Counters and run-time settings of the training step."""

    @classmethod
    def from_flat(cls, arrays: Arrays) -> "Groups":
        groups: dict[str, Arrays] = {group: {} for group in cls._fields}
        for full_name, array in arrays.items():
            group, _, name = full_name.partition("/")
            groups[group][name] = array
        return cls(**groups)

    def flat(self, groups: Collection[str] | None = None) -> Arrays:
        """The arrays of these groups, by default all, under their full names."""
        flat = {}
        for group, arrays in zip(self._fields, self, strict=True):
            if arrays and (groups is None or group in groups):
                for name, array in arrays.items():
                    flat[f"{group}/{name}"] = array
        return flat


WEIGHTS = ("params", "state")
"""The groups that a forward pass reads."""

LEARNED = (*WEIGHTS, "optimizer")

DRAWS = "draws"
"""The `loop` variable that counts the steps of `nnx.jit` with random numbers, once there is one."""


class Variables:
    """A model's arrays on its device, and its `progress`.

    Only steps and `write` change them. Between any two lines of Python, `reading` shows a state
    from which training can go on exactly, to a signal handler and to other threads too.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.progress = Progress()
        self.bound: Arrays = {}
        """By full name. Programs are bound to this dict; all else goes through the methods."""
        self.layout = 0
        """Counts changes to the set of arrays, after which programs must be bound again."""
        self.edits = 0
        """Counts writes to the weights and to the optimizer's state."""
        self._unfinished: tuple[Arrays, Collection[str], Progress] | None = None
        self.renew_locks()
        _all_variables.add(self)

    def renew_locks(self) -> None:
        self.lock = threading.RLock()
        """Held while a step or a write is under way."""
        self.training_lock = threading.RLock()
        """Held for an epoch or a step, since two at once would share one place in the data."""
        self.readers: list[None] = []
        """An entry for each thread that waits to read, or is reading."""

    def arrays(self) -> Groups:
        """The arrays themselves, not copies."""
        return Groups.from_flat(self.bound.copy())

    def flat(self, groups: tuple[str, ...] = Groups._fields) -> Arrays:
        """The same, for these groups, by full name."""
        return {name: x for name, x in self.bound.copy().items() if name.startswith(groups)}

    def loop(self, name: str) -> Array:
        """A host copy of one of the `loop` variables."""
        return self.backend.to_numpy(self.bound[f"loop/{name}"])

    @contextlib.contextmanager
    def reading(self) -> Iterator[Groups]:
        """The arrays, which like `progress` do not change during this block."""
        self.readers.append(None)
        try:
            with self.lock:
                self._finish()  # a signal handler may have interrupted a write
                yield self.arrays()
        finally:
            self.readers.pop()

    def let_readers_in(self) -> None:
        """Call between steps if there are `readers`, who might otherwise never get the lock."""
        time.sleep(0.001)

    def write(
        self,
        values: Groups | None = None,
        progress: Progress | None = None,
        remove: Groups | None = None,
    ) -> None:
        """Set or add `values`, drop the arrays named in `remove`, and set `progress`, all at once.

        A value of another shape or dtype than before must be named in `remove` too.
        """
        given = {} if values is None else values.flat()
        removed = () if remove is None else remove.flat()
        with self.lock:
            if self._unfinished:
                self._finish()
            for name, value in given.items():  # whatever may run out of memory comes first
                if name in removed or name not in self.bound:
                    given[name] = self.backend.variable(value)
            if removed or (values and (values.params or values.state or values.optimizer)):
                self.edits += 1
            try:
                self._unfinished = given, removed, progress or self.progress
                self._finish()
            except BaseException:  # such as Ctrl-C
                self._finish()
                raise

    def update(self, values: Groups | None = None, **progress: Any) -> None:
        """`write`, with new values for only these fields of `progress`."""
        with self.lock:
            self.write(values, self.progress._replace(**progress))

    def _finish(self) -> None:
        """Carry out the write that was begun. Doing so twice does no harm."""
        unfinished, arrays = self._unfinished, self.bound
        if unfinished is None:
            return
        given, removed, progress = unfinished
        for name in removed:
            self.layout += 1
            arrays.pop(name, None)
        for name, value in given.items():
            if name in arrays:
                self.backend.assign(arrays, name, value)
            else:
                self.layout += 1
                arrays[name] = value
        self.progress, self._unfinished = progress, None


def joint_name(place: int, name: str) -> str:
    """Among the variables of several models, `"loop/step"` of the first is `"loop/0/step"`."""
    return name.replace("/", f"/{place}/", 1)


def split_joint_name(name: str) -> tuple[int, str]:
    group, place, rest = name.split("/", 2)
    return int(place), f"{group}/{rest}"


class JointVariables:
    """The variables `names` of several models, for a step that changes those at `changed`."""

    def __init__(
        self,
        backend: Backend,
        members: Sequence[Variables],
        names: Iterable[str],
        changed: Collection[int],
    ) -> None:
        self.backend = backend
        self.bound: Any = _JointArrays(members, names)
        # All threads take locks in one order, as a fork does, so none waits for another forever.
        self._members = sorted(members, key=id)
        self._changed = sorted((members[place] for place in changed), key=id)

    @property
    def layout(self) -> int:
        total = 0
        for variables in self._members:
            total += variables.layout
        return total

    def flat(self, groups: tuple[str, ...] = Groups._fields) -> Arrays:
        return {name: x for name, x in self.bound.items() if name.startswith(groups)}

    def holding_locks(self, step: Callable[[Any], Any], inputs: Any) -> Any:
        """`step(inputs)`, during which no other thread reads or changes any of the models."""
        locks = []
        for variables in self._changed:
            if variables.readers:
                variables.let_readers_in()
            locks.append(variables.training_lock)
        for variables in self._members:
            locks.append(variables.lock)
        return _holding(locks, step, inputs)


def _holding(locks: list[Any], step: Callable[[Any], Any], inputs: Any) -> Any:
    """Unlike an `ExitStack`, nested `with` blocks leave no gap where Ctrl-C could keep a lock."""
    if not locks:
        return step(inputs)
    with locks[0]:
        return _holding(locks[1:], step, inputs)


class _JointArrays(Mapping[str, Array]):
    """A view of the members' arrays by joint name, to which a program can be bound."""

    def __init__(self, members: Sequence[Variables], names: Iterable[str]) -> None:
        self._homes: dict[str, tuple[Arrays, str]] = {}
        for name in names:
            place, own_name = split_joint_name(name)
            self._homes[name] = members[place].bound, own_name

    def __getitem__(self, name: str) -> Array:
        arrays, own_name = self._homes[name]
        return arrays[own_name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def update(self, changed: Arrays) -> None:
        """The end of an eager step, of which no signal handler may see half."""
        with signals_held():
            for name, array in changed.items():
                arrays, own_name = self._homes[name]
                arrays[own_name] = array


_all_variables: WeakSet[Variables] = WeakSet()
_paused: dict[int, contextlib.ExitStack] = {}


def _pause_for_fork() -> None:
    """Wait for steps on other threads, or the child would get half-updated weights."""
    stack = _paused[threading.get_ident()] = contextlib.ExitStack()
    for variables in sorted(_all_variables, key=id):
        stack.enter_context(variables.reading())


def _go_on_in_parent() -> None:
    _paused.pop(threading.get_ident()).close()


def _go_on_in_child() -> None:
    _go_on_in_parent()
    for variables in _all_variables:
        if variables.training_lock.acquire(blocking=False):
            variables.training_lock.release()
        else:  # it is held by a thread that the child lacks
            variables.renew_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_for_fork, after_in_parent=_go_on_in_parent, after_in_child=_go_on_in_child
    )
