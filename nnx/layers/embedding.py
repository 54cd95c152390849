"""Layers that turn symbols and positions into vectors."""

from dataclasses import KW_ONLY, dataclass

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.kernels.embedding import embed, embed_backward, sinusoids, widen
from nnx.layers.base import Backward, Initializer, Layer, Scope, joined
from nnx.layers.declarations import Lookup
from nnx.layers.initializers import Normal, find_initializer
from nnx.layers.sequences import blank, sequence, step_positions
from nnx.validate import check_count, refuse


@dataclass(frozen=True)
class Embedding(Layer):
    """Looks up ids from 0 to `vocabulary - 1` in a table: (rows, ...) -> (rows, ..., width).

    Steps of (rows, time) that hold `padding_id` give zeros, and later layers and the loss skip
    them. The weight (vocabulary, width) starts with rows of about unit length, unless `init` says
    otherwise.
    """

    vocabulary: int
    width: int
    _: KW_ONLY
    padding_id: int | None = None
    init: str | Initializer | None = None

    def __post_init__(self) -> None:
        check_count(self, "vocabulary", "width")
        if self.vocabulary >= 2**31:
            raise refuse(self, "vocabulary", "below 2³¹, as ids are looked up as int32")
        _table_initializer(self.init, self.width)
        if self.padding_id is not None:
            check_count(self, "padding_id", least=0)
            if self.padding_id >= self.vocabulary:
                raise refuse(self, "padding_id", f"below the vocabulary of {self.vocabulary}")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, init = scope.xp, _table_initializer(self.init, self.width)
        table = scope.param("weight", (self.vocabulary, self.width), init)
        lookup = Lookup(scope.path, x, self.vocabulary, self.padding_id)
        scope.shared.declared.lookups.append(lookup)
        ids, own_mask = scope.exact(x), None
        if self.padding_id is not None:
            if x.ndim != 2:
                raise InputError(
                    f"expected ids (rows, time), got shape {tuple(x.shape)}; "
                    "leave out padding_id for ids that are not sequences"
                )
            own_mask = widen(xp, ids) != self.padding_id

        def backward(dy: Array) -> None:
            scope.add_grad("weight", embed_backward(xp, table, ids, blank(scope, dy, own_mask)))

        y = blank(scope, embed(xp, table, ids), own_mask)
        return scope.with_mask(y, joined([scope.mask(x), own_mask])), backward


@dataclass(frozen=True)
class PositionEmbedding(Layer):
    """Adds a learned vector for each position to (rows, time, width). Padding is not counted.

    The weight is (max_length, width), and starts as that of `Embedding` does.
    """

    max_length: int
    _: KW_ONLY
    init: str | Initializer | None = None

    def __post_init__(self) -> None:
        check_count(self, "max_length")
        _table_initializer(self.init, 1)

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, sequence(scope, x)
        _, length, width = x.shape
        if length > self.max_length:
            raise InputError(
                f"got sequences of {length} steps, but max_length is {self.max_length}; "
                "cut the sequences or raise max_length"
            )
        table = scope.param(
            "weight", (self.max_length, width), _table_initializer(self.init, width)
        )
        scope.shared.max_steps = min(scope.shared.max_steps or self.max_length, self.max_length)
        positions = step_positions(scope, x)

        def backward(dy: Array) -> Array:
            dvectors = xp.sum(dy, axis=0) if positions.ndim == 1 else dy
            scope.add_grad("weight", embed_backward(xp, table, positions, dvectors))
            return dy

        return scope.with_mask(x + embed(xp, table, positions), scope.mask(x)), backward


@dataclass(frozen=True)
class SinusoidalPositions(Layer):
    """Adds fixed sines and cosines of the position to (rows, time, width), for any length.

    Columns 2i and 2i + 1 get the sine and cosine of `position / 10000 ** (2i / width)`. Padding is
    not counted. The waves are of size 1, so pair it with `Embedding(..., init=Normal(1.0))`.
    """

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        x = sequence(scope, x)
        waves = sinusoids(scope.xp, step_positions(scope, x), x.shape[-1], x.dtype)
        return scope.with_mask(x + waves, scope.mask(x)), lambda dy: dy


def _table_initializer(init: str | Initializer | None, width: int) -> Initializer:
    return Normal(width**-0.5) if init is None else find_initializer(init)
