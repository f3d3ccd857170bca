"""The token table, which also scores the vocabulary at the output."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from orthoattn.errors import require
from orthoattn.layers.positions import Hidden
from orthoattn.layers.weights import normal, weight
from orthoattn.sharding import constrain


class Embedding(nn.Module):
    """Rows start small, for modest first logits, and are scaled by √width on the way in."""

    vocab_size: int
    width: int
    scaled: bool = True

    @nn.compact
    def table(self, dtype: Any) -> Float[Array, "vocab width"]:
        init, shape = normal(0.25 * self.width**-0.5), (self.vocab_size, self.width)
        table = weight(self, "table", init, shape, ("vocab", "embed"), dtype=dtype)
        return constrain(table, "vocab", None)

    def __call__(self, tokens: Int[Array, "batch length"], dtype: Any) -> Hidden:
        require(
            tokens.ndim == 2 and jnp.issubdtype(tokens.dtype, jnp.integer),
            f"expected integer tokens shaped [batch, length], not {tokens.dtype}{tokens.shape}",
        )
        if not isinstance(tokens, jax.core.Tracer):
            with jax.ensure_compile_time_eval():
                known = bool(jnp.all((tokens >= 0) & (tokens < self.vocab_size)))
            require(known, f"token ids must lie in [0, {self.vocab_size})")
        rows = jnp.take(self.table(dtype), constrain(tokens, "batch", "length"), axis=0)
        return constrain(rows, "batch", "length", None) * (self.width**0.5 if self.scaled else 1)

    def logits(self, hidden: Hidden) -> Float[Array, "batch length vocab"]:
        table = self.table(hidden.dtype)
        return jnp.einsum("btw,vw->btv", hidden, table, preferred_element_type=jnp.float32)
