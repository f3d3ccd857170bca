"""The original Transformer (Vaswani et al., 2017), with one table for both languages."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from orthoattn.layers.context import Context
from orthoattn.layers.cross_attention import Memory
from orthoattn.layers.positions import Hidden
from orthoattn.models.config import ModelConfig
from orthoattn.models.network import Tokens
from orthoattn.models.transformer import Decoder


class EncoderDecoder(Decoder):
    """`num_layers` on each side. A target reads the source document that has its segment id."""

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        config.blocks(causal=False)

    def setup(self) -> None:
        super().setup()
        self.encoder = self.config.stack(causal=False)

    def __call__(  # type: ignore[override]
        self,
        source: Tokens,
        tokens: Tokens,
        source_segment_ids: Tokens | None = None,
        segment_ids: Tokens | None = None,
    ) -> Float[Array, "batch length vocab"]:
        """The logits of each next token of the target, `tokens`."""
        memory = self.encode(source, source_segment_ids)
        return self.embedding.logits(self.hidden(tokens, segment_ids, memory=memory))

    def encode(self, source: Tokens, segment_ids: Tokens | None = None) -> Memory:
        x, ids = self._embed(source, segment_ids)
        return Memory(self.encoder(x, Context.of(x, ids)), ids)

    def hidden(  # type: ignore[override]
        self,
        tokens: Tokens,
        segment_ids: Tokens | None = None,
        *,
        memory: Memory,
        cache_length: int | None = None,
    ) -> Hidden:
        x, ids = self._embed(tokens, segment_ids)
        return self.stack(x, Context.decoding(self, x, ids, cache_length), memory)

    def _embed(self, tokens: Tokens, segment_ids: Tokens | None) -> tuple[Hidden, Tokens]:
        tokens = jnp.asarray(tokens)
        ids = jnp.ones_like(tokens) if segment_ids is None else jnp.asarray(segment_ids)
        return self.embedding(tokens, self.config.compute_dtype(tokens)), ids
