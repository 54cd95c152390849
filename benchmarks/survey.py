"""Cases for every interface, with shapes drawn at random so that none can have been tuned for."""

import itertools
import math
import random
from dataclasses import replace

from benchmarks.cases import PROMPT_LENGTH, Case
from benchmarks.networks import Network, cnn, gpt, lstm, mlp
from benchmarks.suites import DTYPES, ON_GPU, also_on_one_core, fitting

SETTINGS = list(itertools.product(DTYPES, (0, 1)))
"""Each dtype, on all cores and on one."""
MOST_FLOPS = 2e9
"""A step's limit, and about an epoch's. It keeps the survey to minutes."""
TRAINING = ("dense", "cnn", "deep", "lstm", "dense", "gpt", "dense", "deep")
INTERFACES = {
    "train_step": (("dense", "cnn", "deep", "lstm"), ("torch", "jax", "sklearn")),
    "predict": (("dense", "gpt", "deep", "cnn"), ("torch", "jax", "numpy", "onnxruntime")),
    "evaluate": (("dense", "lstm", "deep", "cnn"), ("torch", "jax")),
    "predictor": (("dense", "deep"), ("numpy", "onnxruntime", "jax")),
    "jacobian": (("dense", "deep"), ("torch", "jax")),
    "generate": (("lstm", "gpt"), ("jax",)),
    "estimator": (("dense", "deep"), ("sklearn",)),
    "save": (("dense", "deep"), ("torch", "sklearn")),
    "load": (("dense", "deep"), ("torch", "sklearn")),
    "eager": (("dense", "cnn", "deep", "gpt"), ("torch", "sklearn")),
}
"""The kinds of network to draw, and the peers. `eager` is `fit` with `compile=False`."""
PLAIN_ONLY = ("sklearn", "numpy", "onnxruntime")


class Draw(random.Random):
    def size(self, low: int, high: int) -> int:
        """Every order of magnitude is equally likely, and so are odd sizes."""
        return int(math.exp(self.uniform(math.log(low), math.log(high + 1))))

    def network(self, kind: str) -> Network:
        size = self.size
        if kind == "cnn":
            filters = tuple(size(3, 48) for _ in range(self.randint(1, 3)))
            return cnn(size(8, 40), size(1, 8), filters, size(2, 100), self.choice((3, 3, 5)))
        if kind == "lstm":
            return lstm(size(5, 1000), size(4, 64), size(8, 256), size(8, 512))
        if kind == "gpt":
            heads, length = self.randint(1, 6), size(8, 512)
            width = heads * size(4, 40)
            return gpt(size(5, 1000), width, heads, self.randint(1, 3), size(16, 512), length)
        if kind == "deep":
            hidden = [size(5, 64)] * self.randint(5, 12)
        else:
            hidden = [size(4, 1024) for _ in range(self.randint(1, 3))]
        outputs = size(1, 1000)
        return mlp(
            *(size(2, 1024), *hidden, outputs),
            activation=self.choice(("ReLU", "Tanh")),
            regression=outputs < 3 or self.random() < 0.25,
        )

    def training(self, kind: str, most_rows: int = 4096) -> Case:
        network = self.network(kind)
        affordable_rows = int(MOST_FLOPS / network.training_flops())
        batch = self.size(1, max(1, min(most_rows, affordable_rows)))
        weights = sum(math.prod(s) for part in network.footprints() for s in part.params.values())
        values = batch * sum(math.prod(part.output) for part in network.footprints())
        # Roughly what a step costs a peer, in operations: products, Adam, maps and overhead.
        cost = batch * network.training_flops() + 100 * (weights + values) + 1e7
        steps = max(4, round(2 * MOST_FLOPS / cost))
        return fitting(f"{network.label}, batch {batch}", network, batch, steps, rounds=2)


def survey(gpu: bool, seed: int, count: int) -> list[Case]:
    """`count` training shapes, and an eighth as many for each other interface."""
    cases = []
    for interface in ("fit", *INTERFACES, "matmul"):
        draw = Draw(f"{seed} {interface}")  # so that a smaller count gives the same first cases
        for index in range(count if interface == "fit" else math.ceil(count / 8)):
            if index % len(SETTINGS) == 0:
                settings = draw.sample(SETTINGS, len(SETTINGS))
            dtype, threads = settings[index % len(SETTINGS)]
            case = _draw_case(draw, interface, index)
            names = tuple(name for name in case.contenders if _supports(name, case, gpu))
            if gpu and interface == "fit":
                names = ON_GPU
            if len(names) > 1:
                case = replace(case, contenders=names, dtype=dtype, threads=threads)
                fastest = "jax-scan" if interface == "fit" else "jax"
                cases.append(case if gpu else also_on_one_core(case, fastest))
    return cases


def _supports(name: str, case: Case, gpu: bool) -> bool:
    if name in PLAIN_ONLY:
        return not gpu and (case.network is None or case.network.plain)
    # On a CPU, XLA runs a convolution some twenty times slower inside a loop than outside it.
    return name != "jax-scan" or case.network.layers[0][0] != "Conv2D"


def _draw_case(draw: Draw, interface: str, index: int) -> Case:
    if interface == "fit":
        return draw.training(TRAINING[index % len(TRAINING)])
    if interface == "matmul":
        size = draw.size(5, 1000)
        batch = draw.size(1, min(4096, int(MOST_FLOPS / size**3)))
        contenders = ("nnx", "numpy", "torch", "jax")
        return Case(f"{batch}×{size}×{size}", interface, contenders, None, batch, size=size)
    kinds, peers = INTERFACES[interface]
    most_rows = {"predictor": 1, "generate": 16, "jacobian": 64}.get(interface, 4096)
    case = draw.training(kinds[index % len(kinds)], most_rows)
    if interface == "eager":
        return replace(case, contenders=("nnx-eager", *peers), steps=max(4, case.steps // 4))
    steps = {"estimator": case.steps, "generate": case.network.input_shape[0] - PROMPT_LENGTH}
    contenders = ("nnx", *peers)
    return replace(case, interface=interface, contenders=contenders, steps=steps.get(interface, 1))
