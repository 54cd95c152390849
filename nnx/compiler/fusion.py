"""Joins tasks into groups that each become one kernel, and puts the groups in order."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nnx.compiler.graph import Node
from nnx.compiler.indexing import Nest
from nnx.compiler.tasks import Task

Job: TypeAlias = Task | Node
"""A task, or a control node that runs as it is."""

Needs: TypeAlias = dict[int, bool]
"""The jobs that must come first, by number, and whether each may be in the same kernel."""

RECENT_SIBLINGS = 8
"""How many of the latest tasks over the same array a task tries to join."""

SHORT_ROW = 16
"""In elements. Shorter rows leave part of a vector idle."""

SINGLE_POINT = Nest(1)


@dataclass(eq=False)
class Group:
    """Jobs that become one kernel, or else one control node."""

    jobs: list[int]
    needs: Needs
    members: int
    """`jobs` as a set of bits."""
    ancestors: int
    """Every job that must come first, directly or not, as a set of bits."""
    nest: Nest = SINGLE_POINT
    reduced: Nest = SINGLE_POINT
    product: bool = False
    after_product: bool = False
    """Whether it needs a product's result, directly or not."""
    alone: bool = True
    """Whether nothing may join it."""
    computes: bool = False
    """Whether its latest task computes a node, as opposed to copying one."""


def fuse(jobs: Sequence[Job], needs: Sequence[Needs], alone: Callable[[Task], bool]) -> list[Group]:
    """Group `jobs`, each of which comes after those that it needs.

    A task joins the tasks whose results it reads at its own point, so that values stay in
    registers. Failing that, it joins a task that passes over the same array in the same way.
    """
    group_of: list[Group] = []
    groups: dict[Group, None] = {}
    tasks_by_pattern: dict[Hashable, list[int]] = defaultdict(list)
    for i, (job, need) in enumerate(zip(jobs, needs, strict=True)):
        ancestors = 0
        for earlier in need:
            ancestors |= group_of[earlier].members | group_of[earlier].ancestors
        group = Group([i], dict(need), members=1 << i, ancestors=ancestors)
        group.after_product = any(group_of[j].product or group_of[j].after_product for j in need)
        group_of.append(group)
        groups[group] = None
        if isinstance(job, Task):
            group.nest, group.reduced = job.nest, job.reduced
            group.product, group.alone = job.op == "matmul", alone(job)
            group.computes = job.computes
        if not isinstance(job, Task) or group.alone:
            continue

        partners = sorted((earlier for earlier, fusable in need.items() if fusable), reverse=True)
        for pattern in _access_patterns(job):
            if not any(need.values()):
                partners += reversed(tasks_by_pattern[pattern][-RECENT_SIBLINGS:])
            tasks_by_pattern[pattern].append(i)
        for partner in partners:
            other = group_of[partner]
            if other is not group and _absorb(group, other, group_of):
                del groups[other]
                for later in groups:
                    if later.ancestors & group.members:
                        later.ancestors |= group.members | group.ancestors
                group.ancestors &= ~group.members
    return list(groups)


def _access_patterns(task: Task) -> list[Hashable]:
    """A key for each array that a task passes over in full: equal if it does so in the same way."""
    points, terms = task.nest.size, task.reduced.size
    if points == terms == 1:
        return ["scalars"]  # any two are cheaper as one kernel
    if task.op == "matmul":
        return []
    arrays = (x for x in (task.target, *task.inner_strides) if x.size >= points * terms)
    return [(x, task.inner_strides.get(x), points, terms) for x in arrays]


def _absorb(group: Group, other: Group, group_of: list[Group]) -> bool:
    """Move `other` into `group`, if the two can be one kernel."""
    nest = group.nest.join(other.nest)
    if group.alone or other.alone or nest is None or _better_apart(group, other):
        return False
    if _delays_scalar(group, other) or _delays_scalar(other, group):
        return False
    reduced = group.reduced if group.reduced.size > 1 else other.reduced
    if group.reduced.size > 1 and other.reduced.size > 1:
        both = group.reduced.join(other.reduced)
        if both is None or group.product or other.product:
            return False
        reduced = both
    if _must_follow(group, other, group_of) or _must_follow(other, group, group_of):
        return False
    group.nest, group.reduced, group.product = nest, reduced, group.product or other.product
    group.jobs = sorted(group.jobs + other.jobs)
    group.members |= other.members
    group.ancestors |= other.ancestors
    group.after_product |= other.after_product
    for job in other.jobs:
        group_of[job] = group
    group.needs = {
        job: group.needs.get(job, True) and other.needs.get(job, True)
        for job in group.needs | other.needs
        if group_of[job] is not group
    }
    return True


def _better_apart(group: Group, other: Group) -> bool:
    """Whether `group` is a plain run of maps that a product's short rows would break up."""
    shape = other.nest.shape
    short_rows = other.product and len(other.jobs) == 1 and len(shape) > 1 and shape[-1] < SHORT_ROW
    return short_rows and group.computes and not group.nest.cuts


def _delays_scalar(early: Group, late: Group) -> bool:
    """Whether `early` makes scalars that could be ready before the first product, unlike `late`.

    A loss's divisor and an optimizer's step size are such scalars. Joined to the sum of the loss,
    they would make the backward pass or the updates wait for every row.
    """
    is_early = not (early.product or early.after_product)
    return early.nest.size == 1 and is_early and late.after_product


def _must_follow(late: Group, early: Group, group_of: Sequence[Group]) -> bool:
    """Whether `early` has to be finished before `late` starts."""
    for job, fusable in late.needs.items():
        if group_of[job] is early:
            if not fusable:
                return True
        elif group_of[job].ancestors & early.members:  # through some third group
            return True
    return False


def schedule(groups: Sequence[Group], urgent: Callable[[Group], bool]) -> list[Group]:
    """An order that keeps to the graph's own, except that `urgent` groups run once they can."""
    group_of = {job: group for group in groups for job in group.jobs}
    waiting = {group: {group_of[job] for job in group.needs} for group in groups}
    followers = defaultdict(list)
    for group, earlier in waiting.items():
        for other in earlier:
            followers[other].append(group)

    def priority(group: Group) -> tuple[int, int]:
        return 0 if urgent(group) else 1, group.jobs[0]

    ready = sorted(priority(group) for group in groups if not waiting[group])
    order = []
    while ready:
        _, first_job = heapq.heappop(ready)
        done = group_of[first_job]
        order.append(done)
        for group in followers[done]:
            waiting[group].remove(done)
            if not waiting[group]:
                heapq.heappush(ready, priority(group))
    assert len(order) == len(groups), "fusion made a cycle"
    return order
