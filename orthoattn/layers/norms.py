"""RMSNorm and LayerNorm."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from orthoattn.layers.weights import constant, weight

NormKind = Literal["rms", "layer"]
Gain = Literal["vector", "scalar", "none"]


@dataclasses.dataclass(frozen=True)
class NormConfig:
    kind: NormKind = "rms"
    gain: Gain = "vector"


class Norm(nn.Module):
    """Normalises in float32. LayerNorm also centres, and has a bias beside a vector gain."""

    config: NormConfig

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        centred, gain = self.config.kind == "layer", self.config.gain
        y = x.astype(jnp.float32)
        if centred:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-5)
        if gain != "none":
            y *= weight(self, "scale", constant(1), x.shape[-1:] if gain == "vector" else ())
        if centred and gain == "vector":
            y += weight(self, "bias", constant(0), x.shape[-1:])
        return y.astype(x.dtype)
