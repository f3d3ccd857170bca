"""Text <-> token ids."""

from orthoattn.data.tokenizers.base import Tokenizer
from orthoattn.data.tokenizers.bpe import Bpe
from orthoattn.data.tokenizers.loading import load_tokenizer
from orthoattn.data.tokenizers.plain import Bytes, Words

__all__ = ["Bpe", "Bytes", "Tokenizer", "Words", "load_tokenizer"]
