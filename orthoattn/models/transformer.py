"""The decoder and the encoder."""

from typing import ClassVar

from orthoattn.errors import require
from orthoattn.layers.context import Context
from orthoattn.layers.positions import Hidden
from orthoattn.models.config import TOKEN_KEYS
from orthoattn.models.network import TokenNetwork


class Decoder(TokenNetwork):
    """Causal blocks, which give the float32 logits of each next token.

    To decode, pass `cache_length` and make "cache" and "folded" mutable: the first call reads
    the prompt, and calls that are given those collections go on from it.

    >>> import jax
    >>> from orthoattn.models import ModelConfig
    >>> model = Decoder(ModelConfig(d_model=32, num_layers=1), vocab_size=256)
    >>> tokens = jax.numpy.zeros((2, 8), int)
    >>> model.apply(model.init(jax.random.key(0), tokens), tokens).shape
    (2, 8, 256)
    """

    keys: ClassVar[tuple[str, ...]] = (*TOKEN_KEYS, "cache")

    def setup(self) -> None:
        super().setup()
        self.stack = self.config.stack(causal=self.causal)

    def body(self, x: Hidden, context: Context) -> Hidden:
        return self.stack(x, context)


class Encoder(Decoder):
    """The same blocks with no causal mask: for masked tokens, classification and regression."""

    keys: ClassVar[tuple[str, ...]] = TOKEN_KEYS
    causal = False

    def body(self, x: Hidden, context: Context) -> Hidden:
        require(context.cache_length is None, "an encoder cannot decode with a cache")
        return self.stack(x, context)
