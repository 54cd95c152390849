"""The fixed benchmarks, as lists of cases."""

import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.cases import BASELINES, Case
from benchmarks.networks import Network, cnn, gpt, lstm, mlp

DTYPES = ("float32", "float64")
TORCH_AND_JAX = ("torch", "jax", "jax-scan")
ON_GPU = ("nnx", "torch", "torch-graph", "jax-scan")


def fitting(name: str, network: Network, batch: int, steps: int, **options: Any) -> Case:
    peers = (*TORCH_AND_JAX, "sklearn") if network.plain else TORCH_AND_JAX
    return Case(name, "fit", ("nnx", *peers), network, batch, steps, **options)


WORKLOADS = {
    case.name: case
    for case in [
        fitting("tiny", mlp(2, 8, 2), 4, 4000),
        fitting("tabular", mlp(64, 128, 64, 10), 32, 1000),
        fitting("surrogate", mlp(8, 64, 64, 64, 4, activation="Tanh"), 256, 400),
        fitting("mnist", mlp(784, 256, 128, 10), 128, 100),
        fitting("wide", mlp(1024, 2048, 2048, 10), 512, 4),
        fitting("cnn", cnn(28, 1, (16, 32), 10), 64, 24),
        fitting("lstm", lstm(65, 32, 128, 64), 32, 24),
        fitting("gpt", gpt(65, 128, 4, 4, 512, 64), 16, 8),
    ]
}
LARGE_WORKLOADS = [
    fitting("mnist-8k", mlp(784, 256, 128, 10), 8192, 16),
    fitting("wide-8k", mlp(1024, 4096, 4096, 10), 8192, 8),
    fitting("cnn-1k", cnn(32, 3, (64, 128), 10), 1024, 16),
    fitting("lstm-512", lstm(65, 128, 512, 128), 512, 8),
    fitting("gpt-64", gpt(65, 384, 6, 6, 1536, 256), 64, 8),
]


def also_on_one_core(case: Case, *peers: str) -> Case:
    """In a small step threads can be a burden, so these peers also run without them."""
    small = case.flops < 3e8 and not case.threads
    more = [f"{name}@1" for name in peers if small and name in case.contenders]
    return replace(case, contenders=(*case.contenders, *more))


def on_backend(cases: list[Case], backend: str, precision: str) -> list[Case]:
    """TF32 changes only float32, so the other dtypes are not run a second time."""
    kept = [case for case in cases if precision == "float32" or case.dtype == "float32"]
    return [replace(case, backend=backend, precision=precision) for case in kept]


def peak(gpu: bool) -> list[Case]:
    if gpu:
        return []
    return [
        Case("FMA peak", "fma", ("llvm",), steps=10**10, dtype=dtype, threads=threads, rounds=5)
        for dtype in DTYPES
        for threads in (1, 0)
    ]


def matmul(gpu: bool) -> list[Case]:
    """Every size at each batch count that is not too much work. Eager nnx is NumPy or CuPy."""
    most_work, most_values = (2**37, 2**26) if gpu else (2**33, 2**22)
    dtypes = (*DTYPES, "float16") if gpu else DTYPES
    sizes = (16, 32, 64, 128, 256, 512, 1024, 2048)
    batches = (1, 16, 1024) if gpu else (1, 16, 256)
    cases = []
    for dtype, size, batch in itertools.product(dtypes, sizes, batches):
        if batch * size**3 > most_work or batch * size**2 > most_values:
            continue
        contenders = ("nnx", "nnx-eager", "torch", "jax")
        if gpu and dtype in DTYPES:  # the CPU backend does not compute in float16
            contenders += ("nnx-cpu",)
        name = f"{batch}×{size}×{size}"
        cases.append(
            Case(name, "matmul", contenders, batch=batch, size=size, dtype=dtype, rounds=5)
        )
    return cases


def training(gpu: bool) -> list[Case]:
    if not gpu:
        cases = [also_on_one_core(case, "torch", "jax-scan") for case in WORKLOADS.values()]
        return [replace(c, contenders=(*c.contenders, "torch-compile"), rounds=5) for c in cases]
    longer = [replace(case, steps=max(case.steps, 100)) for case in WORKLOADS.values()]
    return [replace(case, contenders=(*ON_GPU, *BASELINES)) for case in longer + LARGE_WORKLOADS]


def startup(gpu: bool) -> list[Case]:
    cases = [replace(case, contenders=ON_GPU) if gpu else case for case in WORKLOADS.values()]
    return [replace(c, clock="cold", rounds=3 if c.name == "tabular" else 1) for c in cases]


def features(gpu: bool) -> list[Case]:
    def tabular(name: str, after: tuple = (), **options: Any) -> Case:
        case = fitting(name, mlp(64, 128, 64, 10, after=after), 32, 500, **options)
        peers = (*TORCH_AND_JAX, "jax-scan@1")
        if case.feature == "weights":  # the only one of these that scikit-learn has
            peers += ("sklearn",)
        return replace(case, contenders=ON_GPU if gpu else ("nnx", *peers))

    return [
        tabular("dropout", ("Dropout", 0.1)),
        tabular("layer norm", ("LayerNorm",)),
        tabular("batch norm", ("BatchNorm",)),
        tabular("sample weights", feature="weights"),
        tabular("clipping", feature="clipping"),
        tabular("validation", feature="validation"),
    ]


def scaling(gpu: bool) -> list[Case]:
    case = replace(WORKLOADS["tabular"], contenders=("nnx",), clock="cold", rounds=2)
    return [replace(case, name=f"{32 * n:,} rows", steps=n) for n in (3125, 31250)]


def estimators(gpu: bool) -> list[Case]:
    networks = {"adult": mlp(108, 128, 64, 2), "housing": mlp(13, 128, 64, 1, regression=True)}
    base = Case("", "estimator", ("nnx", "sklearn"), None, 200, dtype="float64", clock="first")
    return [
        replace(base, name=f"{data}, seed {seed}", network=network, data=data, seed=seed, rounds=1)
        for data, network in networks.items()
        for seed in range(3)
        if os.environ.get("NNX_DATA")
    ]


def grid_search(gpu: bool) -> list[Case]:
    case = replace(WORKLOADS["tabular"], interface="grid_search", contenders=("nnx", "nnx-serial"))
    return [replace(case, name="4 rates × 3 folds", clock="first", rounds=2)]


def prediction(gpu: bool) -> list[Case]:
    network = mlp(8, 64, 64, 64, 4, activation="Tanh", regression=True)
    contenders = ("nnx", "numpy", "onnxruntime", "onnxruntime@1", "jax", "jax@1")
    return [
        Case(f"{interface}, {rows:,} at a time", interface, contenders, network, rows, rounds=5)
        for interface, rows in [("predictor", 1), *(("predict", n) for n in (256, 4096, 65536))]
    ]


def ranks(gpu: bool) -> list[Case]:
    contenders = ("nnx-ranks", "nnx", "torch-ranks", "torch")
    return [replace(WORKLOADS["cnn"], contenders=contenders, steps=48, threads=1, rounds=2)]


def busy(gpu: bool) -> list[Case]:
    """The seed keeps the quiet times apart from the saved results of `training`."""
    return [
        replace(case, contenders=("nnx",), busy=busy, seed=1)
        for case in WORKLOADS.values()
        for busy in (False, True)
    ]


SUITES: dict[str, Callable[[bool], list[Case]]] = {
    suite.__name__: suite
    for suite in (
        *(peak, matmul, training, startup, features, scaling),
        *(estimators, grid_search, prediction, ranks, busy),
    )
}
