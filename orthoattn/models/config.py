"""The `model.*` keys, and how they are dealt out to the layers."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from orthoattn import sharding
from orthoattn.errors import require, require_positive
from orthoattn.layers.attention_config import (
    ATTENTIONS,
    POSITIONS,
    AttentionConfig,
    Cache,
    Sampling,
)
from orthoattn.layers.block import BlockConfig
from orthoattn.layers.extras import Extras, RecipeName
from orthoattn.layers.feed_forward import FeedForwardConfig
from orthoattn.layers.norms import Gain, NormConfig, NormKind
from orthoattn.layers.stack import Stack
from orthoattn.registry import Table

NETWORKS: Table[Any] = Table("model.network")  # Filled in `models/__init__.py`.
_EXTRAS = tuple(field.name for field in dataclasses.fields(Extras))
TRANSFORMER_KEYS = (
    *("num_layers", "num_heads", "num_kv_heads", "mlp_dim", "dtype"),
    *("attention", "qk", "qk_sampling", "position", "max_length", "recipe", *_EXTRAS),
    *("block", "norm", "norm_gain", "activation", "use_bias", "dropout"),
    *("skips", "feed_forward", "frozen_layers", "signature_loss"),
    *("num_experts", "experts_per_token", "balance_weight", "backend", "scan_layers", "remat"),
)
TOKEN_KEYS = (*TRANSFORMER_KEYS, "scale_embeddings")
RandomWeights = Literal["orthogonal", "gaussian", "sparse"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A network's shape and variants; `docs/config.md` describes each key."""

    network: str = "decoder"
    d_model: int = 128
    num_layers: int = 4
    num_heads: int = 4
    num_kv_heads: int | None = None
    mlp_dim: int | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    attention: str = "dot_product"
    qk: str | tuple[str, ...] = "orthogonal"
    qk_sampling: Sampling = "sliced"
    position: str = "rope"
    max_length: int | None = None

    recipe: RecipeName = "plain"
    qk_affine: bool | None = None
    qk_shift_rate: float | None = None
    qk_induction: float | None = None
    head_gates: bool | None = None

    block: str = "pre_norm"
    norm: NormKind = "rms"
    norm_gain: Gain = "vector"
    activation: str = "squared_relu"
    use_bias: bool = False
    scale_embeddings: bool = True
    dropout: float = 0.0
    skips: bool = True
    feed_forward: bool = True
    frozen_layers: tuple[int, ...] = ()
    signature_loss: float = 0.0

    num_experts: int = 1
    experts_per_token: int = 2
    balance_weight: float = 0.01

    patch_size: int = 4
    segment_length: int = 64
    spectral_radius: float = 0.9
    leak_rate: float = 0.3
    ridge: float = 0.01
    random_weights: RandomWeights = "orthogonal"

    backend: str = "auto"
    cache: Cache = "keys_and_values"
    scan_layers: bool = False
    remat: bool = False

    def __post_init__(self) -> None:
        require_positive("model", self, "d_model", "num_layers", "num_heads", "num_kv_heads")
        require_positive("model", self, "mlp_dim", "max_length", "num_experts", "experts_per_token")
        require_positive("model", self, "patch_size", "segment_length")
        for name in ("ridge", "balance_weight", "signature_loss"):
            require(getattr(self, name) >= 0, f"model.{name} cannot be negative")
        require(0 <= self.dropout < 1, f"model.dropout must lie in [0, 1), not {self.dropout}")
        require(
            isinstance(self.qk, str) or len(self.qk) == self.num_layers,
            f"model.qk lists {len(self.qk)} kinds, but model.num_layers is {self.num_layers}",
        )
        require(
            all(0 <= i < self.num_layers for i in self.frozen_layers),
            f"model.frozen_layers must lie between 0 and {self.num_layers - 1}",
        )
        NETWORKS[self.network].check(self)

    @property
    def hidden_dim(self) -> int:
        return self.mlp_dim or 4 * self.d_model

    @property
    def extras(self) -> Extras:
        return Extras.of(self.recipe, **{name: getattr(self, name) for name in _EXTRAS})

    @property
    def needs_max_length(self) -> bool:
        variants = ATTENTIONS[self.attention], POSITIONS[self.position]
        return self.uses("max_length") and any(variant.needs_max_length for variant in variants)

    def build(self, *, vocab_size: int | None = None, num_outputs: int | None = None) -> Any:
        """The network: over tokens if it has a vocabulary, and with a head if it has outputs."""
        return NETWORKS[self.network].from_config(self, vocab_size, num_outputs)

    def compute_dtype(self, x: jax.Array) -> Any:
        """The dtype to compute in, on the device that will process `x`."""
        if self.dtype == "auto":
            return jnp.float32 if sharding.device_kind(x) == "cpu" else jnp.bfloat16
        return jnp.dtype(self.dtype)

    def blocks(self, *, causal: bool) -> tuple[BlockConfig, ...]:
        """The settings of each layer."""
        # Keeps the residual stream's size at the start independent of the depth.
        output_gain = (2 * self.num_layers) ** -0.5 if self.skips else 1.0
        feed_forward = FeedForwardConfig(
            mlp_dim=self.hidden_dim,
            activation=self.activation,
            num_experts=self.num_experts,
            experts_per_token=self.experts_per_token,
            balance_weight=self.balance_weight,
            use_bias=self.use_bias,
            output_gain=output_gain,
        )
        kinds = (self.qk,) * self.num_layers if isinstance(self.qk, str) else self.qk
        return tuple(
            BlockConfig(
                attention=AttentionConfig(
                    d_model=self.d_model,
                    num_heads=self.num_heads,
                    num_kv_heads=self.num_kv_heads or self.num_heads,
                    causal=causal,
                    attention=self.attention,
                    qk=qk,
                    qk_sampling=self.qk_sampling,
                    extras=self.extras,
                    position=self.position,
                    max_length=self.max_length,
                    backend=self.backend,
                    cache=self.cache,
                    use_bias=self.use_bias,
                    output_gain=output_gain,
                ),
                feed_forward=feed_forward if self.feed_forward else None,
                norm=NormConfig(self.norm, self.norm_gain),
                wiring=self.block,
                skips=self.skips,
                dropout=self.dropout,
                frozen=i in self.frozen_layers,
            )
            for i, qk in enumerate(kinds)
        )

    def stack(self, *, causal: bool) -> Stack:
        return Stack(self.blocks(causal=causal), self.scan_layers, self.remat, self.signature_loss)

    def uses(self, name: str) -> bool:
        """Whether the key `model.NAME` means anything to this network and kind of attention."""
        needs_qk = name.startswith("qk")
        read = name in ("network", "d_model", *NETWORKS[self.network].keys)
        return read and (ATTENTIONS[self.attention].has_qk or not needs_qk)

    def unused(self) -> list[str]:
        """Sentences about the settings that others have made pointless."""
        notes = []
        foreign = {f.name for f in dataclasses.fields(self)} - {*NETWORKS[self.network].keys}
        if keys := self._changed(*sorted(foreign - {"network", "d_model"})):
            notes.append(f"model.network={self.network} does not use {', '.join(keys)}")
        if not ATTENTIONS[self.attention].has_qk:
            keys = ["model.qk", *self._changed("qk_sampling")]
            keys += [
                f"model.{name}"
                for name in _EXTRAS
                if not self.uses(name) and getattr(self.extras, name) != getattr(Extras, name)
            ]
            keys += [f"model.position={self.position}"] * POSITIONS[self.position].needs_qk
            notes.append(
                f"model.attention={self.attention} has no Q and K, "
                f"so these do not apply: {', '.join(keys)}"
            )
        single = (self.num_kv_heads or self.num_heads) == 1
        if single and self.uses("qk_induction") and self.extras.qk_induction:
            notes.append("a single key head stays ordinary, so model.qk_induction does not apply")
        expert_keys = "experts_per_token", "balance_weight"
        for cause, holds, names in (
            ("model.num_experts=1", self.num_experts == 1, expert_keys),
            (
                "model.feed_forward=false",
                not self.feed_forward,
                ("activation", "mlp_dim", "num_experts"),
            ),
            ("model.qk_affine=false", not self.extras.qk_affine, ("qk_shift_rate",)),
            ("a model with no table of positions", not self.needs_max_length, ("max_length",)),
        ):
            if holds and (keys := self._changed(*names)):
                notes.append(f"{cause} does not use {', '.join(keys)}")
        return notes

    def _changed(self, *names: str) -> list[str]:
        return [f"model.{n}" for n in names if getattr(self, n) != getattr(ModelConfig, n)]
