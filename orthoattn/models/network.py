"""What networks share: how a config builds them, and the head that pools a sequence."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from orthoattn.layers.context import Context
from orthoattn.layers.embedding import Embedding
from orthoattn.layers.positions import Hidden
from orthoattn.layers.weights import Linear
from orthoattn.models.config import TOKEN_KEYS, ModelConfig

Tokens = Int[Array, "batch length"]


def mean_over_tokens(x: Hidden, segment_ids: Tokens | None) -> Float[Array, "batch width"]:
    """In float32, without the padding."""
    real = jnp.ones(x.shape[:2]) if segment_ids is None else jnp.asarray(segment_ids) != 0
    total = jnp.sum(x.astype(jnp.float32) * real[..., None], axis=1)
    return total / jnp.maximum(real.sum(1, keepdims=True), 1)


class PooledHead(nn.Module):
    """Class logits or regression values, from the mean over each row's tokens."""

    num_outputs: int

    @nn.compact
    def __call__(self, x: Hidden, segment_ids: Tokens | None) -> Float[Array, "batch outputs"]:
        output = Linear(self.num_outputs, gain=0.25, use_bias=True, name="output")
        return output(mean_over_tokens(x, segment_ids))


class TokenNetwork(nn.Module):
    """An embedding, a body that subclasses define, and the embedding's transpose or a head.

    `segment_ids` packs several documents into a row, with 0 for padding. With `num_outputs`, a
    row is one example, and the result is its class logits or regression values.
    """

    config: ModelConfig
    vocab_size: int
    num_outputs: int | None = None

    keys: ClassVar[tuple[str, ...]] = TOKEN_KEYS  # The `model.*` keys that it reads.
    causal: ClassVar[bool] = True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        """Raises `UserError` for settings that make no sense in this network."""
        config.blocks(causal=cls.causal)

    @classmethod
    def from_config(cls, config: ModelConfig, vocab_size: int, num_outputs: int | None) -> Any:
        return cls(config, vocab_size, num_outputs)

    def setup(self) -> None:
        self.embedding = Embedding(
            self.vocab_size, self.config.d_model, self.config.scale_embeddings
        )
        self.head = PooledHead(self.num_outputs or 0)

    def body(self, x: Hidden, context: Context) -> Hidden:
        raise NotImplementedError

    def __call__(
        self, tokens: Tokens, segment_ids: Tokens | None = None, *, cache_length: int | None = None
    ) -> Float[Array, "batch length vocab"] | Float[Array, "batch outputs"]:
        hidden = self.hidden(tokens, segment_ids, cache_length=cache_length)
        return self.head(hidden, segment_ids) if self.num_outputs else self.embedding.logits(hidden)

    def hidden(
        self, tokens: Tokens, segment_ids: Tokens | None = None, *, cache_length: int | None = None
    ) -> Hidden:
        """The final hidden states. The logits are their products with `output_table`'s rows."""
        tokens = jnp.asarray(tokens)
        x = self.embedding(tokens, self.config.compute_dtype(tokens))
        return self.body(x, Context.decoding(self, x, segment_ids, cache_length))

    def output_table(self, dtype: Any = jnp.float32) -> Float[Array, "vocab width"]:
        return self.embedding.table(dtype)
