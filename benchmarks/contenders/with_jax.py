"""JAX with donated buffers: a jitted call for each step, or a whole epoch under `lax.scan`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.backend import clear_backends

from benchmarks.cases import CLIP_NORM, LEARNING_RATE, PROMPT_LENGTH, Case, Job
from benchmarks.data import Data
from benchmarks.networks import Layer

ASYNC = "jax_cpu_enable_async_dispatch"


def place(case: Case, arrays: Any) -> Any:
    """Set JAX up for the case, and copy the arrays to its device."""
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    # Queued steps overlap with Python. A tiny call, or one that is waited for, only pays for it.
    queued = case.on_gpu or (case.interface == "fit" and case.flops > 1e6)
    if jax.config.read(ASYNC) != queued:
        jax.config.update(ASYNC, queued)
        clear_backends()
    if case.on_gpu:
        precision = "tensorfloat32" if case.precision == "tf32" else "highest"
        jax.config.update("jax_default_matmul_precision", precision)
        number = int(case.backend.partition(":")[2] or 0)
        jax.config.update("jax_default_device", jax.devices("cuda")[number])
    return jax.device_put(arrays, may_alias=False)


def linear(p: dict, prefix: str, x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]) @ p[f"{prefix}weight"] + p[f"{prefix}bias"]
    return rows.reshape(*x.shape[:-1], -1)


def norm(p: dict, prefix: str, x: Array, axis: int = -1) -> Array:
    x = x - x.mean(axis, keepdims=True)
    unit = x * lax.rsqrt((x * x).mean(axis, keepdims=True) + 1e-5)
    return unit * p[f"{prefix}weight"] + p[f"{prefix}bias"]


def lstm(p: dict, x: Array, cache: dict) -> Array:
    def step(state: tuple, from_x: Array) -> tuple:
        write, keep, new, read = jnp.split(from_x + state[0] @ p["recurrent_weight"], 4, axis=-1)
        c = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
        h = jax.nn.sigmoid(read) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((len(x), len(p["recurrent_weight"])), x.dtype)
    first = cache.get("state", (zeros, zeros))
    cache["state"], hs = lax.scan(step, first, linear(p, "", x.swapaxes(0, 1)))
    return hs.swapaxes(0, 1)


def block(p: dict, heads: int, x: Array, cache: dict, start: Any, context: int) -> Array:
    unit, length = norm(p, "attention_norm.", x), x.shape[1]
    q, k, v = (
        linear(p, f"attention.{name}.", unit).reshape(len(x), length, heads, -1).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    if length < context:  # generating, with a key-value cache
        empty = jnp.zeros((len(x), heads, context, k.shape[-1]), x.dtype)
        k = cache["k"] = lax.dynamic_update_slice_in_dim(cache.get("k", empty), k, start, 2)
        v = cache["v"] = lax.dynamic_update_slice_in_dim(cache.get("v", empty), v, start, 2)
    allowed = jnp.arange(context) <= start + jnp.arange(length)[:, None]
    weights = jax.nn.softmax(jnp.where(allowed, q @ k.mT * q.shape[-1] ** -0.5, -jnp.inf))
    x = x + linear(p, "attention.output.", (weights @ v).swapaxes(1, 2).reshape(x.shape))
    hidden = jax.nn.gelu(linear(p, "expand.", norm(p, "hidden_norm.", x)), approximate=False)
    return x + linear(p, "contract.", hidden)


def apply(case: Case, layer: Layer, p: dict, x: Array, cache: dict, start: Any, key: Any) -> Array:
    match layer:
        case ("Dense", _):
            return linear(p, "", x)
        case ("ReLU",):
            return jax.nn.relu(x)
        case ("Tanh",):
            return jnp.tanh(x)
        case ("Flatten",):
            return x.reshape(len(x), -1)
        case ("Dropout", rate):
            return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x * (1 / (1 - rate)), 0)
        case ("LayerNorm",):
            return norm(p, "", x)
        case ("BatchNorm",):  # timed in training only, and spared the running statistics
            return norm(p, "", x, axis=0)
        case ("Conv2D", *_):
            layout = ("NHWC", "HWIO", "NHWC")
            return p["bias"] + lax.conv_general_dilated(
                x, p["weight"], (1, 1), "SAME", None, None, layout
            )
        case ("MaxPool2D", size):
            rows, side = len(x), x.shape[1] // size
            x = x[:, : side * size, : side * size]
            return x.reshape(rows, side, size, side, size, -1).max((2, 4))
        case ("Embedding", *_):
            return p["weight"][x]
        case ("PositionEmbedding", _):
            return x + lax.dynamic_slice_in_dim(p["weight"], start, x.shape[1])
        case ("LSTM", *_):
            return lstm(p, x, cache)
        case ("TransformerBlock", heads, *_):
            return block(p, heads, x, cache, start, case.network.input_shape[0])
    raise ValueError(layer)


def forward(
    case: Case, params: list, x: Array, key: Any = None, cache: list | None = None, start: Any = 0
) -> Array:
    """When generating, each layer leaves in its dict of `cache` what its next call needs."""
    for index, layer in enumerate(case.network.layers):
        own_key = jax.random.fold_in(key, index) if layer[0] == "Dropout" else None
        x = apply(case, layer, params[index], x, cache[index] if cache else {}, start, own_key)
    return x


def loss_of(
    case: Case, params: list, x: Array, y: Array, weight: Any = None, key: Any = None
) -> Array:
    outputs = forward(case, params, x, key)
    if case.network.regression:
        return jnp.mean((outputs - y) ** 2)
    chosen = jnp.take_along_axis(outputs, y[..., None], -1, mode="promise_in_bounds")[..., 0]
    return jnp.average(jax.nn.logsumexp(outputs, -1) - chosen, weights=weight)


class State(NamedTuple):
    params: list
    means: list
    squares: list
    count: Array
    total: Array
    """The sum of the losses since it was last cleared."""


def first_state(case: Case, data: Data) -> State:
    zeros = jax.tree.map(np.zeros_like, data.weights)
    return place(case, State(data.weights, zeros, zeros, np.int32(0), np.zeros((), case.dtype)))


def update(case: Case, state: State, *batch: Array) -> State:
    """One step of Adam."""
    key = jax.random.fold_in(jax.random.key(0), state.count)
    loss, grads = jax.value_and_grad(partial(loss_of, case, key=key))(state.params, *batch)
    if case.feature == "clipping":
        length = jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in jax.tree.leaves(grads)))
        scale = jnp.minimum(1, CLIP_NORM / (length + 1e-6))
        grads = jax.tree.map(lambda grad: grad * scale, grads)
    count = (state.count + 1).astype(case.dtype)
    rate, unbias = LEARNING_RATE / (1 - 0.9**count), lax.rsqrt(1 - 0.999**count)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.means, grads)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, state.squares, grads)
    params = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) * unbias + 1e-8), state.params, means, squares
    )
    return State(params, means, squares, state.count + 1, state.total + loss)


def fit(case: Case, data: Data, form: str) -> Job:
    state, rng = first_state(case, data), np.random.default_rng(0)
    arrays = place(case, [a for a in (data.x, data.y, data.sample_weight) if a is not None])
    held_out, validate = place(case, data.held_out), jax.jit(partial(loss_of, case))

    def on_rows(state: State, arrays: list, rows: Array) -> State:
        return update(case, state, *(a.at[rows].get(mode="promise_in_bounds") for a in arrays))

    def step(state: State, arrays: list, batches: Array) -> State:
        """Finds its own batch, so that a call sends nothing to the device."""
        position = state.count % case.steps
        state = state._replace(total=jnp.where(position == 0, 0, state.total))
        return on_rows(state, arrays, batches[position])

    def scan(state: State, arrays: list, batches: Array) -> State:
        state = state._replace(total=jnp.zeros_like(state.total))
        return lax.scan(lambda state, rows: (on_rows(state, arrays, rows), None), state, batches)[0]

    advance = jax.jit(scan if form == "scan" else step, donate_argnums=0)

    def epoch() -> float:
        nonlocal state
        order = rng.permutation(len(data.x)).astype(np.int32)  # far quicker than JAX's on a CPU
        batches = jax.device_put(order.reshape(case.steps, case.batch))
        for _ in range(1 if form == "scan" else case.steps):
            state = advance(state, arrays, batches)
        if held_out:
            float(validate(state.params, *held_out))
        return float(state.total) / case.steps

    return Job(epoch)


def train_step(case: Case, data: Data, form: str) -> Job:
    state = first_state(case, data)

    @partial(jax.jit, donate_argnums=0)
    def step(state: State, x: Array, y: Array) -> State:
        return update(case, state._replace(total=jnp.zeros_like(state.total)), x, y)

    def run() -> float:
        nonlocal state
        state = step(state, data.x, data.y)
        return float(state.total)

    return Job(run)


def inference(case: Case, data: Data, function: Callable, *inputs: np.ndarray) -> Job:
    """`function(params, *inputs)`, NumPy in and out. Constant weights make calls cheaper."""
    jitted = jax.jit(partial(function, place(case, data.weights)))
    return Job(lambda: np.asarray(jitted(*inputs)))


def predictor(case: Case, data: Data, form: str) -> Job:
    return inference(case, data, partial(forward, case), data.x)


def predict(case: Case, data: Data, form: str) -> Job:
    if case.network.regression:
        return predictor(case, data, form)
    return inference(case, data, lambda *arguments: forward(case, *arguments).argmax(-1), data.x)


def evaluate(case: Case, data: Data, form: str) -> Job:
    return inference(case, data, partial(loss_of, case), data.x, data.y)


def jacobian(case: Case, data: Data, form: str) -> Job:
    cheaper = jax.jacrev if case.network.outputs <= data.x.shape[1] else jax.jacfwd
    of_row = cheaper(partial(forward, case), argnums=1)
    return inference(case, data, jax.vmap(of_row, (None, 0)), data.x)


def generate(case: Case, data: Data, form: str) -> Job:
    def greedy(params: list, prompt: Array) -> Array:
        def step(carry: tuple, start: Any) -> tuple:
            ids, cache = carry[0], [dict(part) for part in carry[1]]
            ids = forward(case, params, ids, cache=cache, start=start)[:, -1:].argmax(-1)
            return (ids, cache), ids[:, 0]

        carry, first = step((prompt, [{} for _ in params]), 0)
        _, rest = lax.scan(step, carry, PROMPT_LENGTH + jnp.arange(case.steps - 1))
        return jnp.concat([first[None], rest]).T

    return inference(case, data, greedy, data.x[: case.batch, :PROMPT_LENGTH])


def matmul(case: Case, data: Data, form: str) -> Job:
    (a, b), product = place(case, (data.x, data.y)), jax.jit(lambda a, b: a @ b)
    return Job(lambda: product(a, b), wait=jax.block_until_ready)
