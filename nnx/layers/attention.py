"""Attention, and the Transformer block around it."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.kernels.attention import (
    attention,
    attention_backward,
    merge_heads,
    rotary_waves,
    rotate,
    split_heads,
)
from nnx.layers.activations import GELU
from nnx.layers.base import Backward, Initializer, Layer, Scope
from nnx.layers.containers import chain
from nnx.layers.dense import Dense
from nnx.layers.dropout import Dropout
from nnx.layers.initializers import find_initializer
from nnx.layers.norms import LayerNorm
from nnx.layers.sequences import refuse_stream, sequence, step_positions
from nnx.validate import check_count, check_flag, check_number, refuse


@dataclass(frozen=True)
class MultiHeadAttention(Layer):
    """Attention over (rows, time, width), in `heads` heads of `width / heads` columns each.

    No step attends to padding, nor with `causal` to a later step. The projections are Dense
    layers named `query`, `key`, `value` and `output`. With fewer `key_heads`, neighbouring heads
    share their keys and values. `rotary` turns columns i and i + n / 2 of each head's n queries
    and keys by the angle `position / rotary_base ** (2i / n)`, as Llama does.

    Given a context (rows, steps, features), as in `scope.call(name, layer, x, context)`, it takes
    its keys and values from that.
    """

    heads: int
    causal: bool = False
    _: KW_ONLY
    key_heads: int | None = None
    rotary: bool = False
    rotary_base: float = 10_000.0
    bias: bool = True
    init: str | Initializer = "xavier"

    def __post_init__(self) -> None:
        _check_attention(self)
        check_flag(self, "bias")

    def forward(
        self, scope: Scope, x: Array, context: Array | None = None
    ) -> tuple[Array, Backward]:
        xp, x = scope.xp, sequence(scope, x)
        source = x if context is None else self._checked_context(scope, x, context)
        rows, length, width = x.shape
        key_heads, head_width = self.key_heads or self.heads, self._head_width(width)
        group = self.heads // key_heads

        def project(name: str, values: Array, heads: int) -> tuple[Array, Backward]:
            layer = Dense(heads * head_width, self.bias, init=self.init)
            y, backward = scope.run(name, layer, values)
            return split_heads(xp, y, heads), lambda dy: backward(merge_heads(xp, dy))

        def regroup(values: Array, heads: int) -> Array:
            """Heads that share their keys act as one head with `group` times the queries."""
            return xp.reshape(values, (rows, heads, length * self.heads // heads, head_width))

        q, query_backward = project("query", x, self.heads)
        k, key_backward = project("key", source, key_heads)
        v, value_backward = project("value", source, key_heads)
        if self.rotary:
            positions = step_positions(scope.child("rotary"), x)[..., None, :]
            cos, sin = rotary_waves(xp, positions, head_width, self.rotary_base, x.dtype)
            q, k = rotate(xp, q, cos, sin), rotate(xp, k, cos, sin)
        q = regroup(q, key_heads)
        key_mask = scope.mask(source)
        real = None if key_mask is None else key_mask[:, None, :, None]  # laid out like the keys
        steps = xp.arange(length, dtype=xp.int32, device=x.device)
        is_cached = scope.streaming and context is None
        if is_cached:
            steps, k, v, real = self._with_past(scope, steps, k, v, real)

        allowed = None if real is None else real.mT
        if self.causal:
            query_steps = steps if group == 1 else xp.tile(steps, (group,))
            key_steps = xp.arange(k.shape[2], dtype=xp.int32, device=x.device)
            not_later = key_steps <= query_steps[:, None]
            allowed = not_later if allowed is None else allowed & not_later
        mixed, weights = attention(xp, q, k, v, allowed)
        merged = scope.with_mask(merge_heads(xp, regroup(mixed, self.heads)), scope.mask(x))
        y, output_backward = scope.run("output", Dense(width, self.bias, init=self.init), merged)

        def backward(dy: Array) -> Array | tuple[Array, Array]:
            dmixed = regroup(split_heads(xp, output_backward(dy), self.heads), key_heads)
            dq, dk, dv = attention_backward(xp, q, k, v, weights, mixed, dmixed)
            dq = regroup(dq, self.heads)
            if is_cached:
                dk, dv = xp.take(dk, steps, axis=2), xp.take(dv, steps, axis=2)
            if self.rotary:
                dq, dk = rotate(xp, dq, cos, -sin), rotate(xp, dk, cos, -sin)
            dx, by_keys, by_values = query_backward(dq), key_backward(dk), value_backward(dv)
            return dx + by_keys + by_values if context is None else (dx, by_keys + by_values)

        return y, backward

    def _head_width(self, width: int) -> int:
        if width % self.heads:
            raise InputError(
                f"cannot split a width of {width} into {self.heads} heads; "
                "set heads to a divisor of the width"
            )
        if self.rotary and width // self.heads % 2:
            raise InputError(
                f"rotary positions turn pairs of columns, but each head has {width // self.heads}; "
                "make width / heads even"
            )
        return width // self.heads

    def _checked_context(self, scope: Scope, x: Array, context: Array) -> Array:
        if self.causal or self.rotary:
            raise InputError(
                "causal and rotary compare positions within one sequence, but got a context; "
                "leave them out of the layer that attends to it"
            )
        if context.ndim != 3 or context.shape[0] != x.shape[0] or 0 in context.shape[1:]:
            raise InputError(
                f"expected a context ({x.shape[0]}, steps, features), got shape "
                f"{tuple(context.shape)}; give each row a sequence, if only context[:, None, :]"
            )
        return sequence(scope, context)

    def _with_past(
        self, scope: Scope, steps: Array, k: Array, v: Array, real: Array | None
    ) -> tuple[Array, Array, Array, Array | None]:
        """The key-value cache. It has a fixed size, so one program serves every position."""
        xp, capacity = scope.xp, scope.shared.max_steps
        if not self.causal:
            refuse_stream(scope, "set causal=True")
        if capacity is None:
            raise InputError(
                "cannot tell how many steps to keep keys and values for; "
                "pass context=, the length of the sequences that the model was trained on"
            )
        start = scope.carried("start", xp.zeros((), dtype=xp.int32, device=k.device))
        scope.carry("start", start + steps.shape[0])
        source = xp.arange(capacity, dtype=xp.int32, device=k.device) - start
        is_new = (source >= 0) & (source < steps.shape[0])

        def cached(name: str, new: Array) -> Array:
            placed = xp.take(new, xp.where(is_new, source, 0), axis=2)
            cache = xp.where(is_new[:, None], placed, scope.carried(name, xp.zeros_like(placed)))
            scope.carry(name, cache)
            return cache

        real = None if real is None else cached("real", real)
        return start + steps, cached("keys", k), cached("values", v), real


@dataclass(frozen=True)
class TransformerBlock(Layer):
    """A pre-norm Transformer block on (rows, time, width), as in GPT-2.

    ```text
    x = x + dropout(attention(attention_norm(x)))
    x = x + dropout(contract(activation(expand(hidden_norm(x)))))
    ```

    `expand` is a Dense layer of `hidden` units. Weights go by these names, as in
    `"2.attention.query.weight"` and `"2.expand.bias"`. `key_heads`, `rotary` and `rotary_base`
    are those of `MultiHeadAttention`. Given a context, it is a decoder's block, and between those
    two lines adds `dropout(context_attention(context_norm(x), context))`.
    """

    heads: int
    hidden: int
    causal: bool = False
    _: KW_ONLY
    key_heads: int | None = None
    rotary: bool = False
    rotary_base: float = 10_000.0
    dropout: float = 0.0
    activation: Layer = field(default_factory=GELU)
    init: str | Initializer = "xavier"

    def __post_init__(self) -> None:
        _check_attention(self)
        check_count(self, "hidden")
        check_number(self, "dropout", "[0, 1)")
        if not isinstance(self.activation, Layer):
            raise refuse(self, "activation", "a layer, such as nnx.ReLU()")

    def forward(
        self, scope: Scope, x: Array, context: Array | None = None
    ) -> tuple[Array, Backward]:
        x = sequence(scope, x)
        self_attention = MultiHeadAttention(
            self.heads,
            self.causal,
            key_heads=self.key_heads,
            rotary=self.rotary,
            rotary_base=self.rotary_base,
            init=self.init,
        )
        attend: dict[str, Layer] = {"attention_norm": LayerNorm(), "attention": self_attention}
        transform = {
            "hidden_norm": LayerNorm(),
            "expand": Dense(self.hidden, init=self.init),
            "activation": self.activation,
            "contract": Dense(x.shape[-1], init=self.init),
        }
        if self.dropout:
            attend["attention_dropout"] = transform["hidden_dropout"] = Dropout(self.dropout)
        x, attend_backward = _add_branch(scope, attend, x)
        if context is not None:
            x, context_backward = self._add_context(scope, x, context)
        x, transform_backward = _add_branch(scope, transform, x)

        def backward(dy: Array) -> Array | tuple[Array, Array]:
            if context is None:
                return attend_backward(transform_backward(dy))
            dx, dcontext = context_backward(transform_backward(dy))
            return attend_backward(dx), dcontext

        return x, backward

    def _add_context(self, scope: Scope, x: Array, context: Array) -> tuple[Array, Backward]:
        layer = MultiHeadAttention(self.heads, key_heads=self.key_heads, init=self.init)
        queries, norm_backward = scope.run("context_norm", LayerNorm(), x)
        y, attend_backward = scope.run("context_attention", layer, queries, context)
        dropout = {"context_dropout": Dropout(self.dropout)} if self.dropout else {}
        y, dropout_backward = chain(scope, dropout, y)

        def backward(dy: Array) -> tuple[Array, Array]:
            dqueries, dcontext = attend_backward(dropout_backward(dy))
            return dy + norm_backward(dqueries), dcontext

        return x + y, backward


def _check_attention(layer: Any) -> None:
    """The settings that both layers have."""
    check_count(layer, "heads")
    check_flag(layer, "causal", "rotary")
    check_number(layer, "rotary_base", "[1, inf)")
    find_initializer(layer.init)
    if layer.key_heads is not None:
        check_count(layer, "key_heads")
        if layer.heads % layer.key_heads:
            raise refuse(layer, "key_heads", f"a divisor of the {layer.heads} heads")


def _add_branch(scope: Scope, layers: dict[str, Layer], x: Array) -> tuple[Array, Backward]:
    y, backward = chain(scope, layers, x)
    return x + y, lambda dy: dy + backward(dy)
