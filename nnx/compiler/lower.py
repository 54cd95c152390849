"""Lowers a graph to a plan: what to store, then tasks, then fused kernels in order."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nnx.compiler import build
from nnx.compiler.copies import without_copies_of_products
from nnx.compiler.fusion import Group, Job, Needs, fuse, schedule
from nnx.compiler.graph import Graph, Node, node, without_reshape
from nnx.compiler.indexing import contiguous
from nnx.compiler.loops import Kernel
from nnx.compiler.plan import Action, AllReduce, Buffer, Call, Loop, Plan, Ref
from nnx.compiler.storage import stored_nodes
from nnx.compiler.tasks import KernelBuilder, MustStore, Task, whole


class Library(NamedTuple):
    """A backend's library of matrix products.

    Each product that it wants is a kernel of its own, with its operands copied if that makes the
    kernel acceptable.
    """

    wants: Callable[[Node], bool]
    accepts: Callable[[Kernel], bool]


def lower(graph: Graph, library: Library | None = None) -> Plan:
    """The plan for one step."""
    state, inputs, outputs = (
        tuple(map(Buffer.like, nodes)) for nodes in (graph.state, graph.inputs, graph.outputs)
    )
    lowering = _Lowering(library)
    actions = lowering.actions(graph, [*map(Ref, state + inputs)], [*map(Ref, outputs)], depth=0)
    return Plan(state, inputs, outputs, lowering.constants, actions)


@dataclass
class _Lowering:
    library: Library | None
    constants: dict[Buffer, np.ndarray] = field(default_factory=dict)

    def actions(
        self, graph: Graph, given: Sequence[Ref], outputs: Sequence[Ref], depth: int
    ) -> tuple[Action, ...]:
        """The actions that advance the state in place and fill `outputs`.

        `given` holds the state and then the inputs. `depth` counts the loops around the graph.
        """
        refs = dict(zip(graph.state + graph.inputs, given, strict=True))
        graph = graph._replace(updates=tuple(_updates_from_copies(graph)))
        copies = []
        for i, x in enumerate(map(without_reshape, graph.outputs)):
            target = x
            if x in refs or x.op == "literal":  # it lives elsewhere, so the output is a copy
                target = node("input", (), x.shape, x.dtype, f"output {i}")
                copies.append((target, x))
            refs[target] = outputs[i]
        changed = zip(graph.state, graph.updates, strict=True)
        copies += [(old, new) for old, new in changed if new is not old]

        stored, jobs = self._jobs(graph, copies)
        groups = fuse(jobs, list(_needs(jobs, graph)), self._alone)
        kept = set(refs)  # what must reach memory; the rest stays in one kernel's registers
        for group in groups:
            kept.update(_read_from_outside(group, jobs))

        def ref_to(x: Node) -> Ref:
            if x not in refs:
                refs[x] = Ref(Buffer.like(x))
                if x.op == "literal":
                    self.constants[refs[x].buffer] = x.value
            return refs[x]

        def reduces_data(group: Group) -> bool:
            """Whether it makes far less than it reads, so is best done while that is cached."""
            touched = [_touched(jobs[i]) for i in group.jobs]
            made = {x for _, writes in touched for x in writes if x in kept and x not in refs}
            read = {x for reads, _ in touched for x in reads if x not in refs}
            return 2 * sum(x.size for x in made) <= max((x.size for x in read), default=0)

        actions: list[Action] = []
        for group in schedule(groups, reduces_data):
            first = jobs[group.jobs[0]]
            if isinstance(first, Task):
                builder = KernelBuilder(group.nest, group.reduced, stored)
                for task in map(jobs.__getitem__, group.jobs):
                    assert isinstance(task, Task)
                    builder.add(task, keep=task.target in kept or not task.computes)
                kernel = builder.kernel()
                if self.library and self._for_library(first) and self.library.accepts(kernel):
                    kernel = replace(kernel, library=True)
                if kernel.stores:
                    actions.append(Call(kernel, tuple(map(ref_to, builder.args))))
            elif first.op == "scan":
                actions.append(self._loop(first, stored, ref_to, depth))
            else:
                actions.append(AllReduce(first.attr, (ref_to(first),)))
        if self.library and depth > 0:  # outside loops the target would be the step's own state
            lasting = {ref.buffer for ref in (*given, *outputs)}
            actions = without_copies_of_products(actions, lasting)
        return tuple(actions)

    def _alone(self, task: Task) -> bool:
        return task.op == "scatter_add" or self._for_library(task)

    def _for_library(self, task: Task) -> bool:
        return task.op == "matmul" and self.library is not None and self.library.wants(task.source)

    def _jobs(self, graph: Graph, copies: list[tuple[Node, Node]]) -> tuple[set[Node], list[Job]]:
        """The stored nodes, and the jobs that make them and then the `(target, source)` copies."""
        given, nodes = {*graph.state, *graph.inputs}, graph.nodes()
        forced: set[Node] = set()
        while True:
            stored = stored_nodes(graph, forced)
            jobs = [
                job for x in nodes if x in stored and x not in given for job in _jobs_for(x, stored)
            ]
            jobs += [task for target, source in copies for task in whole(target, source, stored)]
            tasks = [job for job in jobs if isinstance(job, Task)]
            more = _not_indexable(tasks, stored)
            if self.library and not more:
                # One product's copy often serves a later one, such as its own gradient.
                for task in filter(self._for_library, tasks):
                    more |= _copies_for(self.library, task, stored | more)
            if not more:
                return stored, jobs
            forced |= more

    def _loop(
        self, scan: Node, stored: set[Node], ref_to: Callable[[Node], Ref], depth: int
    ) -> Loop:
        body, sliced, length, reverse = scan.attr

        def moving(ref: Ref, size: int) -> Ref:
            first, stride = ((length - 1) * size, -size) if reverse else (0, size)
            return Ref(ref.buffer, ref.offset + first, (*ref.moves, (depth, stride)))

        items, carried = build.scan_results(scan), len(body.state)
        operands = [ref_to(without_reshape(x)) for x in scan.inputs[carried:]]
        given = [ref_to(x) for x in items[:carried]]
        slices = zip(operands[:sliced], body.inputs[:sliced], strict=True)
        given += [moving(ref, x.size) for ref, x in slices]
        given += operands[sliced:]
        used = [
            pair for pair in zip(items[carried:], body.outputs, strict=True) if pair[0] in stored
        ]
        outputs = [moving(ref_to(item), y.size) for item, y in used]
        body = body._replace(outputs=tuple(y for _, y in used))
        return Loop(length, self.actions(body, given, outputs, depth + 1), (*given, *outputs))


def _not_indexable(tasks: Sequence[Task], stored: set[Node]) -> set[Node]:
    """Analyse the tasks, and return the further nodes that must be stored for their sake."""
    more = set()
    for task in tasks:
        try:
            task.analyse(stored)
        except MustStore as error:
            assert error.args[0] not in stored
            more.add(error.args[0])
    return more


def _copies_for(library: Library, task: Task, stored: set[Node]) -> set[Node]:
    """The least that must be copied for the library to accept a product."""
    choices = [[None, *_views_under(operand, stored)] for operand in task.source.inputs]
    options = [{x for x in pair if x} for pair in itertools.product(*choices)]
    for copied in sorted(options, key=lambda nodes: sum(x.size for x in nodes)):
        trial, trial_stored = Task(task.target, task.source, task.region), stored | copied
        if not _not_indexable([trial], trial_stored):
            builder = KernelBuilder(trial.nest, trial.reduced, trial_stored)
            builder.add(trial)
            if library.accepts(builder.kernel()):
                return copied
    return set()


def _views_under(x: Node, stored: set[Node]) -> list[Node]:
    """The views between `x` and its array, nearest to the array first.

    A copy of one of those is the likeliest to be shared, and the least likely to transpose.
    """
    views = []
    while x not in stored:
        if x.op != "reshape":
            views.append(x)
        x = x.inputs[0]
    return views[::-1]


def _updates_from_copies(graph: Graph) -> Iterator[Node]:
    """The updates, with a copy of any that is another piece of state, which may change first.

    A copy is written as a cast to the same dtype.
    """
    for old, new in zip(graph.state, graph.updates, strict=True):
        moved = new is not old and without_reshape(new) in graph.state
        yield node("astype", (new,), new.shape, new.dtype) if moved else new


def _jobs_for(x: Node, stored: set[Node]) -> list[Job]:
    """The jobs that produce a stored node. Loops and all-reduces work in place on a copy."""
    if x.op == "scan":
        carried = len(x.attr.body.state)
        starts = zip(build.scan_results(x)[:carried], x.inputs[:carried], strict=True)
        return [*(task for item, start in starts for task in whole(item, start, stored)), x]
    if x.op in ("item", "literal") or x.size == 0:
        return []
    if x.op == "all_reduce":
        return [*whole(x, x.inputs[0], stored), x]
    if x.op == "scatter_add":
        clear = Task(x, build.full(0, x.shape, x.dtype), contiguous(x.shape))
        return [clear, *whole(x, x, stored)]
    return [*whole(x, x, stored)]


def _touched(job: Job) -> tuple[dict[Node, bool], list[Node]]:
    """What a job reads, as in `Task.reads`, and what it writes."""
    if isinstance(job, Task):
        return job.reads | ({job.target: False} if job.op == "scatter_add" else {}), [job.target]
    if job.op == "all_reduce":
        return {job: False}, [job]
    items, carried = build.scan_results(job), len(job.attr.body.state)
    reads = (*items[:carried], *map(without_reshape, job.inputs[carried:]))
    return dict.fromkeys(reads, False), items


def _needs(jobs: Sequence[Job], graph: Graph) -> Iterator[Needs]:
    """Readers follow writers, except that the old state is read before it is replaced."""
    writers: dict[Node, Needs] = defaultdict(dict)
    readers: dict[Node, Needs] = {x: {} for x in graph.state}
    last_control: Needs = {}
    for i, job in enumerate(jobs):
        reads, writes = _touched(job)
        earlier = [
            (writer, at_own_point and computes)
            for x, at_own_point in reads.items()
            for writer, computes in writers[x].items()
        ]
        for x in writes:
            earlier += readers.get(x, {}).items()
            writers[x][i] = isinstance(job, Task) and job.computes
        for x in readers.keys() & reads:
            readers[x][i] = reads[x]
        if isinstance(job, Node):  # all-reduces, and loops that may hold them, keep their order
            earlier += last_control.items()
            last_control = {i: False}
        needs: Needs = {}
        for other, fusable in earlier:
            needs[other] = fusable and needs.get(other, True)
        yield needs


def _read_from_outside(group: Group, jobs: Sequence[Job]) -> set[Node]:
    """The nodes that a group reads from memory."""
    touched = [_touched(jobs[i]) for i in group.jobs]
    made = {x for _, writes in touched for x in writes}
    return {x for reads, _ in touched for x, own in reads.items() if not (own and x in made)}
