"""The one Transformer block, and the ways to wire its branches: `model.block`."""

import dataclasses
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from orthoattn.layers.attention_config import ATTENTIONS, AttentionConfig
from orthoattn.layers.context import Context
from orthoattn.layers.cross_attention import CrossAttention, Memory
from orthoattn.layers.experts import Experts
from orthoattn.layers.feed_forward import FeedForward, FeedForwardConfig
from orthoattn.layers.norms import Norm, NormConfig
from orthoattn.layers.positions import Hidden
from orthoattn.registry import Table
from orthoattn.sharding import constrain

Layer = Callable[[Hidden], Hidden]
Branches = Sequence[tuple[Layer, Layer]]  # Each is a norm and the layer that it goes with.
Skip = Callable[[Hidden, Hidden], Hidden]


def pre_norm(x: Hidden, branches: Branches, skip: Skip) -> Hidden:
    for norm, layer in branches:
        x = skip(x, layer(norm(x)))
    return x


def post_norm(x: Hidden, branches: Branches, skip: Skip) -> Hidden:
    for norm, layer in branches:
        x = norm(skip(x, layer(x)))
    return x


def parallel(x: Hidden, branches: Branches, skip: Skip) -> Hidden:
    first, *others = (layer(norm(x)) for norm, layer in branches)
    return skip(x, sum(others, first))


WIRINGS: Table[Callable[[Hidden, Branches, Skip], Hidden]] = Table(
    "model.block", {"pre_norm": pre_norm, "post_norm": post_norm, "parallel": parallel}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockConfig:
    attention: AttentionConfig
    feed_forward: FeedForwardConfig | None
    norm: NormConfig
    wiring: str = "pre_norm"
    skips: bool = True
    dropout: float = 0.0
    frozen: bool = False

    def __post_init__(self) -> None:
        WIRINGS[self.wiring]


def dropout(x: Hidden, rate: float, key: PRNGKeyArray | None) -> Hidden:
    """Drops nothing without a key, which is how evaluation runs."""
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


class Block(nn.Module):
    """Self-attention, cross-attention if there is a memory, and the feed-forward."""

    config: BlockConfig

    @property
    def freeze_weights(self) -> bool:
        return self.config.frozen

    @nn.compact
    def __call__(
        self,
        x: Hidden,
        context: Context,
        memory: Memory | None = None,
        dropout_key: PRNGKeyArray | None = None,
    ) -> Hidden:
        config = self.config
        branches: list[tuple[Layer, Layer]] = []

        def add(name: str, kind: Callable[..., Callable], settings: object, *extra: Memory) -> None:
            layer = kind(settings, name=name)
            key = None if dropout_key is None else jax.random.fold_in(dropout_key, len(branches))

            def branch(x: Hidden) -> Hidden:
                y = layer(constrain(x, "batch", "length", None), context, *extra)
                return dropout(constrain(y, "batch", "length", None), config.dropout, key)

            branches.append((Norm(config.norm, name=f"{name}_norm"), branch))

        add("attention", ATTENTIONS[config.attention.attention], config.attention)
        if memory is not None:
            add("cross_attention", CrossAttention, config.attention.across(), memory)
        if config.feed_forward is not None:
            dense = config.feed_forward.num_experts == 1
            add("feed_forward", FeedForward if dense else Experts, config.feed_forward)
        return WIRINGS[config.wiring](x, branches, jnp.add if config.skips else lambda x, y: y)
