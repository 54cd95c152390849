"""Penalties on the weights, which are added to the loss and so pass through the optimizer."""

from dataclasses import KW_ONLY, dataclass

from nnx.arrays import Array, Arrays, Namespace
from nnx.validate import check_flag, check_number


@dataclass(frozen=True)
class L2:
    """Adds `strength / 2` times the sum of the squared weights to the training loss.

    Vectors, such as biases and the scales of norms, count only if `biases` is True. `per_row`
    divides the strength by the batch's rows, or by their total weight, as scikit-learn does.
    """

    strength: float
    _: KW_ONLY
    biases: bool = False
    per_row: bool = False

    def __post_init__(self) -> None:
        check_number(self, "strength", "[0, inf)")
        check_flag(self, "biases", "per_row")

    def forward(self, xp: Namespace, params: Arrays, strength: Array) -> tuple[Array, Arrays]:
        """The penalty and its gradients. `strength` is an array, so all strengths share code."""
        chosen = {path: param for path, param in params.items() if self.biases or param.ndim > 1}
        squares = sum(xp.sum(param * param) for param in chosen.values())
        return 0.5 * strength * squares, {path: strength * param for path, param in chosen.items()}
