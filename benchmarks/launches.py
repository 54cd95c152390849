"""What a training step asks of a GPU, counted from its plan. This needs neither a GPU nor CuPy."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from benchmarks.cases import Case
from benchmarks.contenders.with_nnx import built
from benchmarks.data import make_data
from benchmarks.tables import markdown, number
from nnx.arrays import Spec, Step
from nnx.backend import Backend, Program
from nnx.compiler.graph import Graph, walk
from nnx.compiler.tracer import trace
from nnx_cupy.code import generate


class StepRecorded(Exception):
    """Ends `fit` before it takes a step, which on a CPU could be slow."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class Recorder(Backend):
    """Runs every step eagerly, except the training step, which it only traces."""

    def compile(self, step: Step, state: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> Program:
        graph = trace(step, state, inputs)
        changes_state = graph.updates != graph.state
        if changes_state and any(node.kind == "matmul" for node in walk(graph.updates)):
            raise StepRecorded(graph)
        return self.eager(step, state, inputs)


def training_step(case: Case) -> Graph:
    """The graph that `fit` compiles for a full batch of the case."""
    data = make_data(replace(case, steps=2))
    model = built(case, data, backend=Recorder(np))
    try:
        model.fit(data.x, data.y, epochs=1, batch_size=case.batch, progress=False)
    except StepRecorded as recorded:
        return recorded.graph
    raise RuntimeError(f"{case.name}: fit compiled no training step")


def table(cases: list[Case]) -> str:
    rows = []
    for case in cases:
        code = generate(training_step(case))
        rows.append(
            {
                "Workload": case.name,
                "Launches per step": str(code.launch_count),
                "cuBLAS calls": str(code.library_calls),
                "Bytes moved, MB": number(code.bytes_moved / 1e6),
                "Scratch memory, MB": number(code.layout.nbytes / 1e6),
            }
        )
    return markdown(rows)
