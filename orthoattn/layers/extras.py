"""The cheap additions to the plain formula, and the recipes that combine them: `model.recipe`."""

import dataclasses
from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from orthoattn.errors import require, suggestion
from orthoattn.kernels.cpu import matmul
from orthoattn.layers.weights import constant, weight

Features = Float[Array, "batch length features"]
RecipeName = Literal["plain", "tuned"]

AFFINE_RATE = 4.0  # Under Adam, a constant factor on a weight multiplies its learning rate.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extras:
    """The fields mean what the `model.*` keys of the same names mean."""

    qk_affine: bool = False
    qk_shift_rate: float = AFFINE_RATE
    qk_induction: float = 0.0
    head_gates: bool = False

    def __post_init__(self) -> None:
        rate, share = self.qk_shift_rate, self.qk_induction
        require(rate > 0, f"model.qk_shift_rate must be positive, not {rate}")
        require(0 <= share < 1, f"model.qk_induction is a share of the heads below 1, not {share}")

    @classmethod
    def of(cls, recipe: str, **changes: Any) -> "Extras":
        """A recipe, with those of the changes that are not None.

        A recipe builds on the affine, so `qk_affine=False` alone gives the plain formula.
        """
        require(
            recipe in RECIPES, f"model.recipe={recipe} is unknown: {suggestion(recipe, RECIPES)}"
        )
        given = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(
            RECIPES[recipe if given.get("qk_affine", True) else "plain"], **given
        )


# Work folders store a recipe's name alone, so a better one needs a new name.
RECIPES = {
    "plain": Extras(),
    "tuned": Extras(qk_affine=True, qk_shift_rate=32.0, qk_induction=0.25, head_gates=True),
}


class Affine(nn.Module):
    """`x ⊙ (1 + 4a) + rate · b`, with a and b trained from zero, if `qk_affine` is on."""

    extras: Extras

    @nn.compact
    def __call__(self, x: Features) -> Features:
        if not self.extras.qk_affine:
            return x
        a, b = (weight(self, name, constant(0), x.shape[-1:]) for name in ("scale", "shift"))
        return (x * (1 + AFFINE_RATE * a) + self.extras.qk_shift_rate * b).astype(x.dtype)


class Gates(nn.Module):
    """A factor for each head's output, `2 sigmoid(x w)`, which starts at 1."""

    num_heads: int

    @nn.compact
    def __call__(self, x: Features) -> Float[Array, "batch length heads"]:
        w = weight(self, "directions", constant(0), (x.shape[-1], self.num_heads), dtype=x.dtype)
        return 2 * nn.sigmoid(matmul(x, w))


def of_previous_token(
    x: Features, positions: Int[Array, "#batch length"], before: Features | None = None
) -> Features:
    """Moves `x` one place on. A document's first token gets zeros, and a row's first `before`."""
    before = jnp.zeros_like(x[:, :1]) if before is None else before
    return jnp.where(positions[..., None] > 0, jnp.concatenate([before, x[:, :-1]], axis=1), 0)
