"""The settings of one attention layer, and the tables of variants that they name."""

import dataclasses
import math
from typing import Any, Literal

from orthoattn.errors import require, suggestion
from orthoattn.kernels.dispatch import BACKENDS
from orthoattn.layers.extras import Extras
from orthoattn.registry import Table

# Filled in `layers/__init__.py`, since the variants themselves take an `AttentionConfig`.
ATTENTIONS: Table[Any] = Table("model.attention")
PROJECTIONS: Table[Any] = Table("model.qk")
POSITIONS: Table[Any] = Table("model.position")

Sampling = Literal["sliced", "independent", "tied"]
Cache = Literal["keys_and_values", "keys"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The fields mean what the `model.*` keys of the same names mean."""

    d_model: int
    num_heads: int
    num_kv_heads: int
    causal: bool = False
    attention: str = "dot_product"
    qk: str = "orthogonal"
    qk_sampling: Sampling = "sliced"
    extras: Extras = dataclasses.field(default_factory=Extras)
    position: str = "none"
    max_length: int | None = None
    backend: str = "auto"
    cache: Cache = "keys_and_values"
    use_bias: bool = False
    output_gain: float = 1.0

    @property
    def head_size(self) -> int:
        return self.d_model // self.num_heads

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.num_heads // self.num_kv_heads

    @property
    def induction_heads(self) -> int:
        """Among the key heads. The share is rounded up, but leaves one ordinary head."""
        wanted = math.ceil(round(self.extras.qk_induction * self.num_kv_heads, 6))
        return min(wanted, self.num_kv_heads - 1)

    @property
    def projected_queries(self) -> int:
        """The heads of the query projection. An induction head borrows the keys' instead."""
        borrowing = 0 if self.qk_sampling == "tied" else self.induction_heads * self.group
        return self.num_heads - borrowing

    @property
    def variants(self) -> tuple[Any, ...]:
        """The classes of the attention kind, the projection and the position encoding."""
        return ATTENTIONS[self.attention], PROJECTIONS[self.qk], POSITIONS[self.position]

    def __post_init__(self) -> None:
        require(
            self.num_heads > 0 and self.d_model % self.num_heads == 0,
            f"model.num_heads={self.num_heads} must divide model.d_model={self.d_model}",
        )
        require(
            self.num_kv_heads > 0 and self.num_heads % self.num_kv_heads == 0,
            f"model.num_kv_heads={self.num_kv_heads} must divide model.num_heads={self.num_heads}",
        )
        for key, known in (
            ("backend", ("auto", *BACKENDS)),
            ("qk_sampling", Sampling.__args__),  # type: ignore[attr-defined]
        ):
            value = getattr(self, key)
            require(value in known, f"model.{key}={value} is unknown: {suggestion(value, known)}")
        attention, projection, position = self.variants
        attention.check(self)
        if attention.has_qk:
            projection.check(self)
        if attention.has_qk or not position.needs_qk:
            position.check(self)

    def across(self) -> "AttentionConfig":
        """The settings of the cross-attention that goes with this self-attention."""
        plain: dict[str, Any] = {"attention": "dot_product", "position": "none", "causal": False}
        extras = dataclasses.replace(self.extras, qk_induction=0.0)
        return dataclasses.replace(self, **plain, extras=extras)

    def require_length(self, length: int, setting: str) -> None:
        """Refuses an input longer than the tables that `setting` brings."""
        require(self.max_length, f"{setting} needs model.max_length")
        require(
            self.max_length and length <= self.max_length,
            f"{setting} cannot read {length} positions: model.max_length is {self.max_length}",
        )
