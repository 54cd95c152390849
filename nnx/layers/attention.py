"""Self-attention, and the Transformer block around it."""

from dataclasses import KW_ONLY, dataclass, field

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.kernels.attention import attention, attention_backward, merge_heads, split_heads
from nnx.layers.activations import GELU
from nnx.layers.base import Backward, Initializer, Layer, Scope
from nnx.layers.containers import chain
from nnx.layers.dense import Dense
from nnx.layers.dropout import Dropout
from nnx.layers.initializers import find_initializer
from nnx.layers.norms import LayerNorm
from nnx.layers.sequences import refuse_stream, sequence
from nnx.validate import check_count, check_flag, check_number, refuse


@dataclass(frozen=True)
class MultiHeadAttention(Layer):
    """Self-attention over (rows, time, width), in `heads` heads of `width / heads` columns each.

    No step attends to padding, nor with `causal` to a later step. The projections are Dense
    layers named `query`, `key`, `value` and `output`.
    """

    heads: int
    causal: bool = False
    _: KW_ONLY
    bias: bool = True
    init: str | Initializer = "xavier"

    def __post_init__(self) -> None:
        check_count(self, "heads")
        check_flag(self, "causal", "bias")
        find_initializer(self.init)

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, sequence(scope, x)
        _, length, width = x.shape
        if width % self.heads:
            raise InputError(
                f"cannot split a width of {width} into {self.heads} heads; "
                "set heads to a divisor of the width"
            )
        projection = Dense(width, self.bias, init=self.init)
        runs = [scope.run(name, projection, x) for name in ("query", "key", "value")]
        q, k, v = (split_heads(xp, projected, self.heads) for projected, _ in runs)
        mask = scope.mask(x)
        real = None if mask is None else mask[:, None, :, None]  # laid out like the keys
        steps = xp.arange(length, dtype=xp.int32, device=x.device)
        if scope.streaming:
            steps, k, v, real = self._with_past(scope, steps, k, v, real)

        allowed = None if real is None else real.mT
        if self.causal:
            not_later = xp.arange(k.shape[2], dtype=xp.int32, device=x.device) <= steps[:, None]
            allowed = not_later if allowed is None else allowed & not_later
        mixed, weights = attention(xp, q, k, v, allowed)
        merged = scope.with_mask(merge_heads(xp, mixed), mask)
        y, output_backward = scope.run("output", projection, merged)

        def backward(dy: Array) -> Array:
            dmixed = split_heads(xp, output_backward(dy), self.heads)
            dq, dk, dv = attention_backward(xp, q, k, v, weights, mixed, dmixed)
            if scope.streaming:
                dk, dv = xp.take(dk, steps, axis=2), xp.take(dv, steps, axis=2)
            pairs = zip(runs, (dq, dk, dv), strict=True)
            dxs: list[Array] = [back(merge_heads(xp, d)) for (_, back), d in pairs]
            return dxs[0] + dxs[1] + dxs[2]

        return y, backward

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
    `"2.attention.query.weight"` and `"2.expand.bias"`.
    """

    heads: int
    hidden: int
    causal: bool = False
    _: KW_ONLY
    dropout: float = 0.0
    activation: Layer = field(default_factory=GELU)
    init: str | Initializer = "xavier"

    def __post_init__(self) -> None:
        check_count(self, "heads", "hidden")
        check_flag(self, "causal")
        check_number(self, "dropout", "[0, 1)")
        find_initializer(self.init)
        if not isinstance(self.activation, Layer):
            raise refuse(self, "activation", "a layer, such as nnx.ReLU()")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        x = sequence(scope, x)
        attend: dict[str, Layer] = {
            "attention_norm": LayerNorm(),
            "attention": MultiHeadAttention(self.heads, self.causal, init=self.init),
        }
        transform = {
            "hidden_norm": LayerNorm(),
            "expand": Dense(self.hidden, init=self.init),
            "activation": self.activation,
            "contract": Dense(x.shape[-1], init=self.init),
        }
        if self.dropout:
            attend["attention_dropout"] = transform["hidden_dropout"] = Dropout(self.dropout)
        x, attend_backward = _add_branch(scope, attend, x)
        x, transform_backward = _add_branch(scope, transform, x)
        return x, lambda dy: attend_backward(transform_backward(dy))


def _add_branch(scope: Scope, layers: dict[str, Layer], x: Array) -> tuple[Array, Backward]:
    y, backward = chain(scope, layers, x)
    return x + y, lambda dy: dy + backward(dy)
