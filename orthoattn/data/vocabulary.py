"""Gets the tokenizer that `data.tokenizer` asks for: loads it, or learns it into the cache."""

import itertools
import logging
import os
from collections.abc import Iterable

from orthoattn.data import cache
from orthoattn.data.config import BPE_VOCAB_SIZE, DataConfig
from orthoattn.data.files import as_path, exists
from orthoattn.data.pieces import in_pieces
from orthoattn.data.progress import counted, progress
from orthoattn.data.tokenizers import Bpe, Bytes, Tokenizer, Words, base, load_tokenizer
from orthoattn.errors import require, suggestion

logger = logging.getLogger(__name__)

KINDS = ("bytes", "bpe", "words")


def named_tokenizer(config: DataConfig) -> Tokenizer:
    """The tokenizer at the path `data.tokenizer`."""
    require(
        exists(as_path(config.tokenizer)),
        f"data.tokenizer={config.tokenizer} is neither a path that exists nor a kind of "
        f"tokenizer; {suggestion(config.tokenizer, KINDS)}",
    )
    return _reporting_size(load_tokenizer(config.tokenizer), config)


def learnt_tokenizer(
    config: DataConfig, blocks: Iterable[bytes], size: int, fingerprints: list[str]
) -> Tokenizer:
    """A tokenizer for a marked stream of about `size` bytes, which is read only if need be."""
    kind = config.tokenizer
    if kind == "bytes":
        return _reporting_size(Bytes(), config)
    vocab_size = config.vocab_size or (BPE_VOCAB_SIZE if kind == "bpe" else None)
    require(size, f"data.tokenizer={kind} learns from the train split, but data.path has none")
    key = cache.digest(kind, vocab_size, fingerprints)
    folder = cache.cache_root(config.cache_dir) / "tokenizers" / key

    def train() -> None:
        with progress(f"Training the {kind} tokenizer", size, exact=False) as advance:
            pieces = itertools.chain.from_iterable(in_pieces(counted(blocks, advance)))
            if kind == "bpe":
                Bpe.train(pieces, vocab_size or BPE_VOCAB_SIZE, size).save(folder)
            else:
                Words.train(pieces, vocab_size).save(folder)

    cache.ensure(folder, folder / base.FOLDER / base.DESCRIPTION, train)
    tokenizer = load_tokenizer(folder)
    if kind == "bpe" and tokenizer.vocab_size != vocab_size:
        logger.warning(
            "The training text is too small for data.vocab_size=%d; the tokenizer has %d tokens",
            vocab_size,
            tokenizer.vocab_size,
        )
    return tokenizer


def worker_count(config: DataConfig) -> int:
    """The threads that tokenize."""
    if config.workers:
        return config.workers
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _reporting_size(tokenizer: Tokenizer, config: DataConfig) -> Tokenizer:
    """Presets set a size for `bpe`, which stays set when a user picks another tokenizer."""
    if config.vocab_size not in (None, tokenizer.vocab_size):
        logger.warning(
            "data.vocab_size=%d has no effect: data.tokenizer=%s has %d tokens",
            *(config.vocab_size, config.tokenizer, tokenizer.vocab_size),
        )
    return tokenizer
