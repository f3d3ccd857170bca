"""Position encodings: `model.position`."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from orthoattn import kernels
from orthoattn.errors import require
from orthoattn.kernels.bias import PositionBias
from orthoattn.kernels.cpu import unfused
from orthoattn.layers.attention_config import AttentionConfig
from orthoattn.layers.context import Context
from orthoattn.layers.weights import constant, normal, weight

Hidden = Float[Array, "batch length width"]
Heads = Float[Array, "batch length heads size"]
Logits = Float[Array, "#batch heads length keys"]


class Position(nn.Module):
    """No encoding, and the places where one can act: `embed`, `rotate`, `bias` or `attend`."""

    config: AttentionConfig

    needs_qk: ClassVar[bool] = False
    needs_max_length: ClassVar[bool] = False
    acts_on_input: ClassVar[bool] = False
    replaces_attention: ClassVar[bool] = False

    @classmethod
    def check(cls, config: AttentionConfig) -> None:
        """Raises `UserError` for settings that make no sense with this encoding."""

    def embed(self, x: Hidden, context: Context) -> Hidden:
        """Acts once, on the network's input, if `acts_on_input`."""
        return x

    def rotate(self, x: Heads, positions: Int[Array, "#batch length"]) -> Heads:
        """Acts on each layer's queries and keys."""
        return x

    def bias(self) -> PositionBias | None:
        """What each layer adds to its logits."""
        return None

    def attend(self, x: Hidden, q: Heads, k: Heads, v: Heads, context: Context) -> Heads:
        """The whole of a layer's attention, its cache included, if `replaces_attention`."""
        raise NotImplementedError

    def add_bias(self, logits: Logits, context: Context) -> Logits:
        bias = self.bias()
        return logits if bias is None else logits + bias.at(context.distance())


def _angles(positions: Int[Array, "..."], count: int) -> Float[Array, "... count"]:
    return positions[..., None] * 10_000 ** (-jnp.arange(count) / count)


class Sinusoidal(Position):
    """Sines and cosines in alternate dimensions (Vaswani et al., 2017)."""

    acts_on_input = True

    @classmethod
    def check(cls, config: AttentionConfig) -> None:
        require(config.d_model % 2 == 0, "model.position=sinusoidal needs an even model.d_model")

    def embed(self, x: Hidden, context: Context) -> Hidden:
        angles = _angles(context.positions, x.shape[-1] // 2)
        waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        return x + waves.reshape(-1, *x.shape[1:]).astype(x.dtype)


class Learned(Position):
    """A trained vector for each position up to `max_length`."""

    acts_on_input = True
    needs_max_length = True

    @nn.compact
    def embed(self, x: Hidden, context: Context) -> Hidden:
        self.config.require_length(context.cache_length or x.shape[1], "model.position=learned")
        assert self.config.max_length
        shape = self.config.max_length, x.shape[-1]
        return x + weight(self, "table", normal(0.2), shape, dtype=x.dtype)[context.positions]


class RoPE(Position):
    """Turns dimensions i and i + size/2 of each head by an angle (Su et al., 2021)."""

    needs_qk = True

    @classmethod
    def check(cls, config: AttentionConfig) -> None:
        require(
            config.head_size % 2 == 0,
            "model.position=rope needs an even head size, "
            f"but model.d_model / model.num_heads is {config.head_size}",
        )

    def rotate(self, x: Heads, positions: Int[Array, "#batch length"]) -> Heads:
        angles = _angles(positions, x.shape[-1] // 2)[:, :, None]
        return _turn(x, jnp.cos(angles), jnp.sin(angles))


@unfused
def _turn(x: Heads, cos: Array, sin: Array) -> Heads:
    first, second = jnp.split(x, 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class ALiBi(Position):
    """A fixed penalty on distance, steeper for some heads than others (Press et al., 2022)."""

    def bias(self) -> PositionBias:
        return kernels.ALiBi.for_heads(self.config.num_heads)


class T5(Position):
    """A trained bias for each of 32 buckets of distance; each layer has its own table."""

    @nn.compact
    def bias(self) -> PositionBias:
        table = weight(self, "table", constant(0), (32, self.config.num_heads))
        # Adam moves a weight by about the learning rate a step: too slow for a logit, unscaled.
        table *= self.config.head_size**0.5
        return kernels.T5Bias(table, bidirectional=not self.config.causal)
