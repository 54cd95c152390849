"""Continuing a sequence of ids by drawing one at a time from a model's logits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nnx.arguments import read_seed
from nnx.arrays import Array, Arrays, Namespace, Spec, Step
from nnx.backend import Backend, Run
from nnx.data import as_array, check_values
from nnx.errors import DivergenceError, InputError
from nnx.kernels import random, sampling
from nnx.kernels.primitives import Several, scan
from nnx.layers.activations import Softmax
from nnx.layers.embedding import Embedding, PositionEmbedding
from nnx.network import Forward, Network, Probe
from nnx.stream import Stream
from nnx.validate import check_count, check_number, refuse

if TYPE_CHECKING:
    from nnx.model import Model

PROMPT_PIECE = 32
"""A prompt is read in pieces of this many steps, and its rest one step at a time."""

SMALLEST_CACHE = 256
"""Each step rewrites the key-value cache, so it is only as long as needed: 256, 1024, 4096, ..."""

WORK_PER_CALL, MOST_STEPS_PER_CALL = 1 << 21, 32
"""Multiplications that dwarf the cost of a call, yet are little to waste past the last id."""

UNKNOWN = -1


@dataclass(frozen=True)
class Generation:
    """The settings of `Model.generate`."""

    length: int
    temperature: float
    top_k: int | None
    stop: int | None
    context: int | None

    def __post_init__(self) -> None:
        check_count(self, "length", least=0)
        check_number(self, "temperature", "[0, 1e30]")
        for name, least in (("top_k", 1), ("stop", 0), ("context", 1)):
            if getattr(self, name) is not None:
                check_count(self, name, least=least)


@dataclass(frozen=True)
class Sampler:
    """The part of the settings that decides the code. The temperature and the seed are inputs."""

    greedy: bool
    top_k: int | None
    banned: tuple[int, ...]

    def draw(self, xp: Namespace, logits: Array, temperature: Array, key: Array) -> Array:
        """logits (rows, ids) -> one id for each row."""
        ids = xp.arange(logits.shape[1], dtype=xp.int32, device=logits.device)
        for banned in self.banned:
            logits = xp.where(ids == banned, -math.inf, logits)
        if not self.greedy:
            if self.top_k is not None and self.top_k < logits.shape[1]:
                logits = sampling.keep_top(xp, logits, self.top_k)
            logits = sampling.add_gumbel_noise(xp, logits, temperature, key)
        return sampling.choose(xp, logits)

    def step(self, forward: Forward) -> Step:
        """Follows `recent` (rows, time) by `given` (steps, rows), drawing the ids that it lacks."""
        carry = getattr(forward, "carry", {})  # in a stream, `forward` reads and replaces these

        def step(xp: Namespace, weights: Arrays, inputs: Arrays) -> tuple[Arrays, Several]:
            def next_id(state: Several, xs: Several) -> tuple[Several, Several]:
                (recent, *carried), (given, key) = state, xs
                carry.update(zip(list(carry), carried, strict=True))
                logits = forward(xp, weights, recent)[0]
                logits = logits[:, -1, :] if logits.ndim == 3 else logits
                drawn = self.draw(xp, logits, inputs["temperature"], random.fold(xp, key, "draw"))
                ids = xp.where(given == UNKNOWN, drawn, given)
                return (xp.concat([recent, ids[:, None]], axis=1)[:, 1:], *carry.values()), (ids,)

            first, xs = (inputs["recent"], *carry.values()), (inputs["given"], inputs["keys"])
            if xs[0].shape[0] == 1:  # a loop would first copy the carry and any tied weights
                return {}, (next_id(first, tuple(x[0, ...] for x in xs))[1][0][None, :],)
            (_, *carried), ids = scan(xp, next_id, first, xs)
            carry.update(zip(list(carry), carried, strict=True))
            return {}, ids

        return step


@dataclass(frozen=True)
class _Text:
    """ids (time, rows), whose unknown entries are filled in from the top."""

    network: Network
    sampler: Sampler
    ids: np.ndarray
    temperature: float
    seed: np.ndarray

    def fill(self, bind: Callable[..., Run], width: int, start: int, stop: int) -> Iterator[int]:
        """Fill in `start` to `stop` from `width` ids at a time, yielding how far it has got."""
        network, backend, rows = self.network, self.network.backend, self.ids.shape[1]
        steps = _steps_per_call(network, rows * width)
        specs = {
            "recent": Spec((rows, width), "int32"),
            "given": Spec((steps, rows), "int32"),
            "keys": Spec((steps, 2), "int32"),
            "temperature": Spec((), network.forward.dtype),
        }

        run = bind(self.sampler, self.sampler.step, specs)
        temperature = np.array(self.temperature, network.forward.dtype)
        keys = (self.seed + np.arange(start, stop + steps)[:, None] * [0, 1]).astype(np.int32)
        for at in range(start, stop, steps):
            inputs = (
                self.ids[at - width : at].T,
                self.ids[at : at + steps],
                keys[at - start :][:steps],
            )
            (drawn,) = run(*map(backend.asarray, (*inputs, temperature)))
            end = min(at + steps, stop)
            self.ids[at:end] = backend.to_numpy(drawn)[: end - at]
            yield end


def generate(model: "Model", prompt: Any, settings: Generation, seed: int | None) -> np.ndarray:
    probe = _language_model(model)
    layers = [layer for _, layer, _ in probe.layers]
    padding = [
        x.padding_id for x in layers if isinstance(x, Embedding) and x.padding_id is not None
    ]
    limits = [x.max_length for x in layers if isinstance(x, PositionEmbedding)]
    context = min([*limits, settings.context] if settings.context else limits, default=None)
    if settings.stop is not None and settings.stop >= probe.outputs:
        raise refuse(settings, "stop", f"one of the model's {probe.outputs} ids")
    given = _read_prompt(model, prompt, probe, padding)
    known, rows = given.shape[-1], given.size // given.shape[-1]
    total = known + settings.length
    ids = np.full((total + MOST_STEPS_PER_CALL, rows), UNKNOWN, np.int32)
    ids[:known] = given.reshape(rows, known).T

    banned = tuple(i for i in padding if i != settings.stop)
    sampler = Sampler(settings.temperature == 0, settings.top_k, banned)
    words = np.random.SeedSequence(read_seed(seed)).generate_state(2)
    text = _Text(model.network, sampler, ids, settings.temperature, words)
    for end in _write(model, text, known, total, context) if settings.length else ():
        if settings.stop is not None and (ids[known:end] == settings.stop).any(axis=0).all():
            break
    new = ids[known:total] if settings.stop is None else _up_to(settings.stop, ids[known:total])
    if (new == UNKNOWN).any():
        raise DivergenceError("generate: the logits are not finite; check the model's weights")
    return np.array(new.T if given.ndim == 2 else new[:, 0], order="C")


def _write(
    model: "Model", text: _Text, start: int, stop: int, context: int | None
) -> Iterator[int]:
    if context is None or start < context:
        stream = Stream(model, context and min(context, _cache_length(stop)))
        while start - stream.steps > PROMPT_PIECE:
            stream(text.ids[stream.steps :][:PROMPT_PIECE].T)
        stream.admit(text.ids[:1].T)
        start = min(stop, context + 1) if context else stop
        yield from text.fill(stream.bind, 1, stream.steps + 1, start)
    if context is not None and start < stop:
        # Once the window slides, every position changes, and with it all that was cached.
        yield from text.fill(model.network.run_forward, context, start, stop)


def _up_to(stop: int, ids: np.ndarray) -> np.ndarray:
    """ids (time, rows), with each row held at its first `stop`, up to the last row's."""
    stopped = np.logical_or.accumulate(ids == stop, axis=0)
    return np.where(stopped, stop, ids)[: 1 + (~stopped).any(axis=1).sum()]


def _steps_per_call(network: Network, ids_per_step: int) -> int:
    if not network.compile or type(network.backend).compile is Backend.compile:
        return 1  # eagerly, a loop saves nothing
    work = ids_per_step * sum(weight.size for weight in network.weights().values())
    return min(max(WORK_PER_CALL // work, 1), MOST_STEPS_PER_CALL)


def _cache_length(steps: int) -> int:
    length = SMALLEST_CACHE
    while length < steps:
        length *= 4
    return length


def _language_model(model: "Model") -> Probe:
    """What is known of the model, which must turn ids into logits for the next id."""
    model.network.weights()  # refuses a model that has none yet
    assert model.input_shape is not None
    probe = model.network.probe(model.input_shape)
    if probe.ids is None or len(model.input_shape) != 1 or len(probe.output_shape) not in (1, 2):
        raise InputError(
            f"generate: expected a model from ids (rows, time) to logits, got one from rows of "
            f"{model.input_shape} to {probe.output_shape}; start it with an Embedding"
        )
    calls = [layer for _, layer, _ in probe.layers]
    if probe.outputs > probe.ids or isinstance(calls[-1], Softmax) or model.classes is not None:
        raise InputError(
            f"generate: expected one logit for each of the {probe.ids} ids; end the model with "
            f"Dense({probe.ids}) and no Softmax, and train it with ids as the targets"
        )
    return probe


def _read_prompt(model: "Model", prompt: Any, probe: Probe, padding: list[int]) -> np.ndarray:
    if isinstance(prompt, str | bytes):
        raise InputError("prompt: expected ids, got text; encode it as the training text was")
    ids = as_array("prompt", prompt, model.backend)
    if ids.ndim > 2:
        raise InputError(f"prompt: expected ids (time,) or (rows, time), got {tuple(ids.shape)}")
    check_values("prompt", ids, model.network, probe.ids)
    ids = (model.backend.to_numpy(ids) if model.backend.owns(ids) else ids).astype(np.int32)
    if any((ids[..., -1] == padding_id).any() for padding_id in padding):
        raise InputError("prompt: a row ends in padding; pad shorter prompts on the left")
    return ids
