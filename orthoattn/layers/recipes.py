"""The cheap additions to the plain formula, and the recipes that combine them: `model.recipe`."""

import dataclasses
from typing import Any

from orthoattn.errors import require, suggestion
from orthoattn.settings import Settings, field_names

AFFINE_RATE = 4.0  # Under Adam, a constant factor on a weight multiplies its learning rate.


class Extras(Settings):
    """What a recipe and the keys of the same names come to."""

    qk_affine: bool = False
    qk_shift_rate: float = AFFINE_RATE
    qk_induction: float = 0.0
    qk_induction_start: int = 0
    qk_norm: bool = False
    qk_head_map: bool = False
    qk_low_rank: float = 0.0
    qk_key_mix: float = 0.0
    qk_blind: bool = False
    head_gates: bool = False

    def validate(self) -> None:
        rate, share = self.qk_shift_rate, self.qk_induction
        require(rate > 0, f"model.qk_shift_rate must be positive, not {rate}")
        require(0 <= share < 1, f"model.qk_induction is a share of the heads below 1, not {share}")
        require(self.qk_induction_start >= 0, "model.qk_induction_start cannot be negative")
        for name in ("qk_low_rank", "qk_key_mix"):
            share = getattr(self, name)
            require(0 <= share <= 1, f"model.{name} is a share from 0 to 1, not {share}")

    def of_layer(self, index: int) -> "Extras":
        early = index < self.qk_induction_start
        return dataclasses.replace(self, qk_induction=0.0) if early else self


_TUNED = Extras(qk_affine=True, qk_shift_rate=32.0, qk_induction=0.25, head_gates=True)
# Work folders store a recipe's name alone, so a better one needs a new name.
RECIPES = {
    "plain": Extras(),
    "tuned": _TUNED,
    "late_induction": dataclasses.replace(_TUNED, qk_induction_start=1),
}


class ShiftRate(Settings, section="model"):
    qk_shift_rate: float | None = None


class Induction(Settings, section="model"):
    qk_induction: float | None = None
    qk_induction_start: int | None = None


class TransformSettings(Induction, ShiftRate):
    qk_affine: bool | None = None
    qk_norm: bool | None = None
    qk_head_map: bool | None = None
    qk_low_rank: float | None = None
    qk_key_mix: float | None = None
    qk_blind: bool | None = None


class RecipeSettings(TransformSettings):
    """A key that is None takes the recipe's value."""

    recipe: str = "plain"
    head_gates: bool | None = None

    def validate(self) -> None:
        require(
            self.recipe in RECIPES,
            f"model.recipe={self.recipe} is unknown: {suggestion(self.recipe, RECIPES)}",
        )

    @property
    def extras(self) -> Extras:
        """A recipe builds on the affine, so `qk_affine=False` alone gives the plain formula."""
        recipe = RECIPES["plain" if self.qk_affine is False else self.recipe]
        given: dict[str, Any] = {name: getattr(self, name) for name in field_names(Extras)}
        return dataclasses.replace(recipe, **{k: v for k, v in given.items() if v is not None})
