"""From a config to a corpus: finds the text, gets a tokenizer, and fills the cache."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np
from etils import epath

from orthoattn.data import cache, store
from orthoattn.data.config import PYDOC, DataConfig
from orthoattn.data.corpus import Corpus
from orthoattn.data.discovery import SPLITS
from orthoattn.data.files import absolute, as_path, exists, is_remote
from orthoattn.data.pieces import Piece, in_pieces
from orthoattn.data.progress import counted, progress
from orthoattn.data.store import Dataset
from orthoattn.data.text import Text
from orthoattn.data.tfds import is_tfds
from orthoattn.data.tokenizers import Tokenizer, load_tokenizer
from orthoattn.data.vocabulary import KINDS, learnt_tokenizer, named_tokenizer, worker_count
from orthoattn.errors import require, suggestion

logger = logging.getLogger(__name__)

_DEFAULTS = DataConfig()
_READING_OPTIONS = ("documents", "text_field", "valid_fraction")


def prepare(
    config: DataConfig, *, tokenizer: Tokenizer | None = None, whole_as: str | None = None
) -> Corpus:
    """Tokenizes `config.path` into the cache, or finds it there.

    Args:
        config: What to read.
        tokenizer: Takes the place of `config.tokenizer` and `config.vocab_size`.
        whole_as: Makes all the text this one split; or, where some files are named for the
            split, those files.
    """
    require(
        whole_as is None or whole_as in SPLITS,
        f"there is no split {whole_as!r}; {suggestion(str(whole_as), SPLITS)}",
    )
    if tokenizer is None and config.tokenizer not in KINDS:
        tokenizer = named_tokenizer(config)
    sources = [_open(path, config, whole_as) for path in config.paths]
    texts = [source for source in sources if isinstance(source, Text)]
    prepared = [source for source in sources if isinstance(source, Dataset)]
    if not whole_as:
        _warn_of_unused_options(config, texts)
    if tokenizer is None:
        tokenizer = _adopt(prepared[0], config) if prepared else _make_tokenizer(texts, config)
    for dataset in prepared:
        require(
            dataset.manifest["tokenizer_fingerprint"] == tokenizer.fingerprint,
            f"data.path: {dataset.folder} was prepared with another tokenizer than the one in "
            "use; give the original text instead",
        )
    datasets = [_cached(s, tokenizer, config) if isinstance(s, Text) else s for s in sources]
    return Corpus(config, tokenizer, datasets, only_split=whole_as)


def _open(path: str, config: DataConfig, whole_as: str | None) -> Text | Dataset:
    if path == PYDOC or is_tfds(path):
        return Text(path, config, whole_as)
    folder = as_path(path)
    if not exists(folder / store.MANIFEST):
        require(
            not exists(folder / store.shard_name("train", 0)),
            f"data.path: {path} is an unfinished dataset; prepare it again from the text",
        )
        return Text(path, config, whole_as)
    require(
        not is_remote(path) or path.startswith("gs://"),
        f"data.path: a prepared dataset must be in a local folder or on gs://, not at {path}",
    )
    dataset = Dataset(absolute(folder))
    if whole_as:
        require(whole_as in dataset.streams, f"data.path: {path} has no {whole_as} split")
        return dataset
    for name in _READING_OPTIONS:
        asked, used = getattr(config, name), dataset.manifest["options"][name]
        require(
            asked in (used, getattr(_DEFAULTS, name)),
            f"data.{name}={asked} cannot apply to {path}, which was prepared with {used}",
        )
    return dataset


def _warn_of_unused_options(config: DataConfig, texts: Sequence[Text]) -> None:
    if not texts:
        return
    if config.text_field != _DEFAULTS.text_field and not any(t.has_fields for t in texts):
        logger.warning("data.text_field has no effect: no file ends in .jsonl, .ndjson or .json")
    fraction = config.valid_fraction
    if fraction not in (0, _DEFAULTS.valid_fraction) and not any(t.held_out for t in texts):
        logger.warning("data.valid_fraction has no effect: files are named as the valid split")


def _adopt(dataset: Dataset, config: DataConfig) -> Tokenizer:
    """A prepared dataset's tokenizer, unless the config asks for something else."""
    tokenizer = load_tokenizer(dataset.folder)
    found = f"{dataset.folder} was prepared with a {tokenizer.kind} tokenizer"
    if config.tokenizer == _DEFAULTS.tokenizer != tokenizer.kind and config.vocab_size is None:
        logger.warning("%s, which is used instead of data.tokenizer=bytes", found)
        return tokenizer
    size = config.vocab_size or tokenizer.vocab_size
    fits = (
        size >= tokenizer.vocab_size if tokenizer.kind == "words" else size == tokenizer.vocab_size
    )
    require(
        config.tokenizer == tokenizer.kind and fits,
        f"{found} of {tokenizer.vocab_size} tokens, which contradicts data.tokenizer or "
        f"data.vocab_size; set data.tokenizer={dataset.folder} data.vocab_size=null",
    )
    return tokenizer


def _make_tokenizer(texts: Sequence[Text], config: DataConfig) -> Tokenizer:
    blocks = (block for text in texts for block in text.train_blocks())
    size = sum(round(text.sizes.get("train", 0) * (1 - text.held_out)) for text in texts)
    return learnt_tokenizer(config, blocks, size, [text.train_fingerprint for text in texts])


def _cached(text: Text, tokenizer: Tokenizer, config: DataConfig) -> Dataset:
    key = cache.digest(text.fingerprint, tokenizer.fingerprint)
    folder = cache.cache_root(config.cache_dir) / "datasets" / key
    cache.ensure(folder, folder / store.MANIFEST, lambda: _build(folder, text, tokenizer, config))
    return Dataset(folder)


def _build(folder: epath.Path, text: Text, tokenizer: Tokenizer, config: DataConfig) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    workers = worker_count(config)
    dtype, size = store.token_dtype(tokenizer.vocab_size), sum(text.sizes.values())
    splits = {}
    with progress("Tokenizing", size) as advance:
        for split, labelled in itertools.groupby(text.blocks(), key=lambda pair: pair[0]):
            writer = store.SplitWriter(folder, split, dtype, size)
            for pieces in in_pieces(counted((block for _, block in labelled), advance)):
                writer.write(
                    _token_stream(pieces, tokenizer, dtype, workers),
                    documents=sum(not piece.before for piece in pieces),
                    text_bytes=sum(len(piece.text.encode()) for piece in pieces),
                )
            splits[split] = writer.finish()
    require(
        "train" in splits or not text.held_out,
        f"data.path: {text.path} is too short to hold out data.valid_fraction={text.held_out}",
    )
    options = {name: getattr(config, name) for name in _READING_OPTIONS}
    store.finish_dataset(
        folder, tokenizer, splits, text_fingerprint=text.fingerprint, options=options
    )


def _token_stream(
    pieces: Sequence[Piece], tokenizer: Tokenizer, dtype: np.dtype, workers: int
) -> np.ndarray:
    separator = np.array([tokenizer.separator], dtype)
    parts = []
    for piece, ids in zip(pieces, tokenizer.encode_pieces(pieces, workers=workers), strict=True):
        if not piece.before:
            parts.append(separator)
        parts.append(np.asarray(ids, dtype))
    return np.concatenate(parts)
