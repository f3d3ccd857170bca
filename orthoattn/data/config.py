"""The settings under `data`."""

import dataclasses
import math
from typing import Literal, get_args

from orthoattn.errors import require, require_positive, suggestion

Documents = Literal["file", "line", "paragraph"]

PYDOC = "builtin:pydoc"
BPE_VOCAB_SIZE = 2048
# The 256 bytes, the separator and a few pieces; the separator, <unk>, <eos> and a word.
_SMALLEST_VOCAB = {"bpe": 260, "words": 4}


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """Which text to read, and how it becomes rows of tokens.

    Attributes:
        path: A file, folder, glob, prepared dataset, `tfds:NAME` or `builtin:pydoc`. Several
            are mixed.
        weights: Each corpus's share of the training rows. By default, its share of the tokens.
        tokenizer: `bytes`, `bpe`, `words`, or the path of a tokenizer or of a work folder.
        vocab_size: The size of the `bpe` vocabulary (2,048 by default), or a cap for `words`.
        seq_len: Tokens in a row.
        documents: Whether a file (or JSON Lines row) is one document, or is cut into several.
        text_field: The field of a JSON Lines row or TFDS record, or the column, with the text.
        valid_fraction: The tail that is held out when no file is named as the validation split.
        cache_dir: Where datasets go. By default `$ORTHOATTN_CACHE`, or `~/.cache/orthoattn`.
        workers: Threads that tokenize. By default, one for each available core.
    """

    path: str | tuple[str, ...] = PYDOC
    weights: tuple[float, ...] | None = None
    tokenizer: str = "bytes"
    vocab_size: int | None = None
    seq_len: int = 128
    documents: Documents = "file"
    text_field: str = "text"
    valid_fraction: float = 0.05
    cache_dir: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        require_positive("data", self, "vocab_size", "seq_len", "workers")
        self._check_corpora()
        self._check_tokenizer()
        require(
            self.documents in get_args(Documents),
            f"data.documents cannot be {self.documents!r}; "
            + suggestion(str(self.documents), get_args(Documents)),
        )
        require(
            0 <= self.valid_fraction < 1,
            f"data.valid_fraction must be at least 0 and below 1, not {self.valid_fraction}",
        )
        require(self.text_field, "data.text_field is empty")
        require(self.cache_dir != "", "data.cache_dir is empty")

    @property
    def paths(self) -> tuple[str, ...]:
        """One path for each corpus."""
        return (self.path,) if isinstance(self.path, str) else tuple(self.path)

    def _check_corpora(self) -> None:
        require(self.paths and all(self.paths), "data.path is empty")
        for path in self.paths:
            require(path != "tfds:", "data.path=tfds: lacks the name of a dataset")
            require(
                path == PYDOC or not path.startswith("builtin:"),
                f"data.path={path}: the only built-in corpus is {PYDOC}",
            )
        if self.weights is not None:
            require(
                len(self.weights) == len(self.paths),
                f"data.weights needs one number for each of the {len(self.paths)} corpora in "
                f"data.path, not {len(self.weights)}",
            )
            require(
                all(0 < weight < math.inf for weight in self.weights),
                f"data.weights must be positive, not {list(self.weights)}",
            )

    def _check_tokenizer(self) -> None:
        require(self.tokenizer, "data.tokenizer is empty")
        if self.vocab_size is None:
            return
        smallest = _SMALLEST_VOCAB.get(self.tokenizer, 1)
        require(
            self.vocab_size >= smallest,
            f"data.vocab_size must be at least {smallest} for {self.tokenizer}, "
            f"not {self.vocab_size}",
        )
