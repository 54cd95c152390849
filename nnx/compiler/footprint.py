"""How much memory a step needs, worked out without generating code or allocating anything."""

from nnx.arrays import ANY_ROWS
from nnx.compiler.graph import Graph
from nnx.compiler.guards import without_guards
from nnx.compiler.lower import lower
from nnx.compiler.memory import pack


def planned_bytes(graph: Graph) -> int:
    """About how many bytes one compiled run of a step needs beyond its state, on any backend.

    That is its scratch memory, inputs, outputs and constants, but not tables of `ANY_ROWS`.
    Call it as `planned_bytes(trace(step, state, inputs))`. It is not a method of `Backend`, which
    lies below the compiler. For rows that do not interact, the result grows about linearly with
    their number, so one call at a modest batch size can choose a chunk size.

    A backend's own choices add to it: on a GPU, a library's product is stored before the
    operations that follow it. An eager run fuses nothing, and can take several times as much.
    """
    plan = lower(without_guards(graph))
    inputs = [buffer for buffer in plan.inputs if buffer.shape[:1] != (ANY_ROWS,)]
    given = sum(buffer.nbytes for buffer in (*inputs, *plan.outputs, *plan.constants))
    return given + pack(plan.actions, plan.given, alignment=1).nbytes
