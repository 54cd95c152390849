"""Continuing a sequence of ids by drawing one at a time from a model's logits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnx.arrays import Array, Arrays, Namespace
from nnx.data.convert import as_array, to_host
from nnx.data.values import check_ids
from nnx.errors import DivergenceError, InputError
from nnx.inference.stream import Sequences, Streaming
from nnx.kernels import random, sampling
from nnx.kernels.primitives import Several, scan
from nnx.runtime.compiled import Results
from nnx.runtime.network import predict, take_carry
from nnx.runtime.structure import Structure
from nnx.runtime.variables import Groups
from nnx.validate import check_count, check_number, read_seed, refuse

PROMPT_PIECE = 32
"""A prompt is read in pieces of this many steps, and its rest one step at a time."""

SMALLEST_CACHE = 256
"""Each step rewrites the key-value cache, so it is only as long as needed: 256, 1024, 4096, ..."""

WORK_PER_CALL, MOST_STEPS_PER_CALL = 1 << 21, 32
"""Enough work to hide a call's overhead, with little wasted after the last id."""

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


@dataclass(frozen=True)
class _Text:
    """ids (time, rows), whose unknown entries are filled in from the top."""

    ids: np.ndarray
    sampler: Sampler
    temperature: float
    seed: np.ndarray


class Generator:
    """Generates with one network, which must turn ids into logits for the next id."""

    def __init__(self, streaming: Streaming) -> None:
        self._streaming, self._network = streaming, streaming.network
        self._draw = self._network.compiled(self._draw_ids)

    def _draw_ids(
        self,
        xp: Namespace,
        variables: Groups,
        inputs: Arrays,
        context: int | None,
        sampler: Sampler,
        streams: bool,
    ) -> Results:
        """Follows `recent` (rows, time) by `given` (steps, rows), drawing the ids that it lacks."""
        carry, forward = take_carry(inputs), self._network.need_built().forward

        def next_id(state: Several, xs: Several) -> tuple[Several, Several]:
            (recent, *carried), (given, key) = state, xs
            options = {"carry": dict(zip(carry, carried, strict=True)), "max_steps": context}
            output = predict(xp, forward, variables, recent, **options if streams else {})
            logits = output.y[:, -1, :] if output.y.ndim == 3 else output.y
            drawn = sampler.draw(xp, logits, inputs["temperature"], random.fold(xp, key, "draw"))
            ids = xp.where(given == UNKNOWN, drawn, given)
            recent = xp.concat([recent, ids[:, None]], axis=1)[:, 1:]
            return (recent, *(output.shared.new_carry[path] for path in carry)), (ids,)

        first, xs = (inputs["recent"], *carry.values()), (inputs["given"], inputs["keys"])
        if xs[0].shape[0] == 1:  # a loop would first copy the carry and any tied weights
            (_, *carried), (ids,) = next_id(first, tuple(x[0, ...] for x in xs))
            return Groups(), (ids[None, :], *carried)
        (_, *carried), (ids,) = scan(xp, next_id, first, xs)
        return Groups(), (ids, *carried)

    def generate(
        self, prompt: Any, settings: Generation, seed: int | None, has_labels: bool
    ) -> np.ndarray:
        structure = self._network.need_built()
        _check_language_model(structure, has_labels)
        limits = [limit for limit in (structure.max_steps, settings.context) if limit]
        if settings.stop is not None and settings.stop >= structure.outputs:
            raise refuse(settings, "stop", f"one of the model's {structure.outputs} ids")
        given = self._read_prompt(prompt, structure)
        known, rows = given.shape[-1], given.size // given.shape[-1]
        total, stop = known + settings.length, settings.stop
        ids = np.full((total + MOST_STEPS_PER_CALL, rows), UNKNOWN, np.int32)
        ids[:known] = given.reshape(rows, known).T

        banned = tuple(padding for padding in structure.padding_ids if padding != stop)
        sampler = Sampler(settings.temperature == 0, settings.top_k, banned)
        words = np.random.SeedSequence(read_seed(seed)).generate_state(2)
        text = _Text(ids, sampler, settings.temperature, words)
        if settings.length:
            for end in self._write(text, known, total, min(limits, default=None)):
                if stop is not None and (ids[known:end] == stop).any(axis=0).all():
                    break
        new = ids[known:total] if stop is None else _up_to(stop, ids[known:total])
        if (new == UNKNOWN).any():
            raise DivergenceError("generate: the logits are not finite; check the model's weights")
        return np.array(new.T if given.ndim == 2 else new[:, 0], order="C")

    def _write(self, text: _Text, start: int, stop: int, context: int | None) -> Iterator[int]:
        """Fill in the text from `start` to `stop`, yielding how far it has got."""
        if context is None or start < context:
            cache_length = None if context is None else min(context, _cache_length(stop))
            past = Sequences(self._streaming, cache_length)
            while start - past.steps > PROMPT_PIECE:
                past.read(text.ids[past.steps : past.steps + PROMPT_PIECE].T)
            past.check_and_upload(text.ids[:1].T)
            start = min(stop, context + 1) if context else stop
            yield from self._fill(text, past, 1, past.steps + 1, start)
        if context is not None and start < stop:
            # Once the window slides, every position changes, and with it all that was cached.
            yield from self._fill(text, None, context, start, stop)

    def _fill(
        self, text: _Text, past: Sequences | None, width: int, start: int, stop: int
    ) -> Iterator[int]:
        """Draw each id from the `width` before it, and from what `past` remembers."""
        backend, ids = self._network.backend, text.ids
        steps = self._steps_per_call(ids.shape[1] * width)
        temperature = np.array(text.temperature, self._network.dtype)
        keys = (text.seed + np.arange(start, stop + steps)[:, None] * [0, 1]).astype(np.int32)
        for at in range(start, stop, steps):
            on_host = {
                "recent": ids[at - width : at].T,
                "given": ids[at : at + steps],
                "keys": keys[at - start : at - start + steps],
                "temperature": temperature,
            }
            inputs = {name: backend.asarray(x) for name, x in on_host.items()}
            if past is None:
                (drawn,) = self._draw(inputs, None, text.sampler, False)
            else:
                drawn = past.advance(self._draw, inputs, steps, text.sampler, True)
            end = min(at + steps, stop)
            ids[at:end] = backend.to_numpy(drawn)[: end - at]
            yield end

    def _steps_per_call(self, ids_per_step: int) -> int:
        network = self._network
        if not (network.compile and network.backend.compiles):
            return 1  # eagerly, a loop saves nothing
        weights = sum(math.prod(x.shape) for x in network.need_built().variables.values())
        return min(max(WORK_PER_CALL // (ids_per_step * weights), 1), MOST_STEPS_PER_CALL)

    def _read_prompt(self, prompt: Any, structure: Structure) -> np.ndarray:
        backend = self._network.backend
        if isinstance(prompt, str | bytes):
            raise InputError("prompt: expected ids, got text; encode it as the training text was")
        ids = as_array("prompt", prompt, backend)
        if ids.ndim > 2:
            raise InputError(
                f"prompt: expected ids (time,) or (rows, time), got {tuple(ids.shape)}"
            )
        assert structure.ids is not None
        check_ids("prompt", ids, backend, structure.ids)
        ids = to_host(backend, ids).astype(np.int32)
        if any((ids[..., -1] == padding_id).any() for padding_id in structure.padding_ids):
            raise InputError("prompt: a row ends in padding; pad shorter prompts on the left")
        return ids


def _up_to(stop: int, ids: np.ndarray) -> np.ndarray:
    """ids (time, rows), with each row held at its first `stop`, up to the last row's."""
    stopped = np.logical_or.accumulate(ids == stop, axis=0)
    return np.where(stopped, stop, ids)[: 1 + (~stopped).any(axis=1).sum()]


def _cache_length(steps: int) -> int:
    length = SMALLEST_CACHE
    while length < steps:
        length *= 4
    return length


def _check_language_model(structure: Structure, has_labels: bool) -> None:
    ids, row, output = structure.ids, structure.row_shape, structure.output_shape
    if ids is None or len(row) != 1 or len(output) not in (1, 2):
        raise InputError(
            f"generate: expected a model from ids (rows, time) to logits, got one from rows of "
            f"{row} to {output}; start it with an Embedding"
        )
    if structure.outputs > ids or structure.squashed_by or has_labels:
        raise InputError(
            f"generate: expected one logit for each of the {ids} ids; end the model with "
            f"Dense({ids}) and no Softmax, and train it with ids as the targets"
        )
