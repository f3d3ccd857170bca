"""Prepared datasets, as training and evaluation see them."""

from collections.abc import Iterator, Sequence

from orthoattn.data import batches, cache
from orthoattn.data.config import DataConfig
from orthoattn.data.discovery import SPLITS
from orthoattn.data.store import Dataset, SplitSize, TokenStream
from orthoattn.data.tokenizers import Tokenizer
from orthoattn.errors import require


class Corpus:
    """One or several prepared datasets with a common tokenizer. `prepare` makes it.

    Attributes:
        tokenizer: What made the tokens.
        fingerprint: A hash of the text, its documents and splits, and the tokenizer.
        folders: The prepared dataset of each path in `data.path`.
        splits: The size of each split, summed over the datasets.
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        datasets: Sequence[Dataset],
        only_split: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.folders = tuple(dataset.folder for dataset in datasets)
        texts = [dataset.manifest["text_fingerprint"] for dataset in datasets]
        self.fingerprint = cache.digest(texts, tokenizer.fingerprint)
        self._config = config
        self._streams = {
            split: streams
            for split in ([only_split] if only_split else SPLITS)
            if (streams := [d.streams[split] for d in datasets if split in d.streams])
        }
        self.splits = {split: _total(streams) for split, streams in self._streams.items()}

    def train_batches(
        self,
        *,
        batch_size: int,
        seed: int,
        start_step: int = 0,
        rows: Sequence[int] | None = None,
    ) -> batches.TrainBatches:
        """Endless shuffled batches. Each token and separator is a target once an epoch.

        Args:
            batch_size: Rows in the global batch.
            seed: Decides the order, with the step.
            start_step: The number of the first batch. Skipping costs nothing.
            rows: The rows of the global batch to read; all of them by default.
        """
        streams = self._split("train")
        require(
            len(streams) == len(self.folders),
            "data.path: every corpus in a mix needs a train split",
        )
        require(start_step >= 0, f"start_step must not be negative, but is {start_step}")
        return batches.TrainBatches(
            streams,
            self._config.weights or [len(stream) for stream in streams],
            separator=self.tokenizer.separator,
            seq_len=self._config.seq_len,
            batch_size=batch_size,
            seed=seed,
            start_step=start_step,
            rows=_checked_rows(rows, batch_size),
        )

    def eval_batches(
        self,
        split: str,
        *,
        batch_size: int,
        seq_len: int | None = None,
        stride: int | None = None,
        rows: Sequence[int] | None = None,
    ) -> Iterator[batches.Batch]:
        """Full-shaped batches that give each token of a split weight 1 exactly once.

        Args:
            split: `train`, `valid` or `test`.
            batch_size: Rows in the global batch. The windows do not depend on it.
            seq_len: Tokens in a row; `data.seq_len` by default.
            stride: Tokens from one window to the next; `seq_len` by default.
            rows: The rows of the global batch to read; all of them by default.
        """
        seq_len = self._config.seq_len if seq_len is None else seq_len
        stride = seq_len if stride is None else stride
        require(seq_len > 0, f"seq_len must be positive, not {seq_len}")
        require(0 < stride <= seq_len, f"stride must be from 1 to seq_len {seq_len}, not {stride}")
        return batches.eval_batches(
            self._split(split),
            separator=self.tokenizer.separator,
            seq_len=seq_len,
            stride=stride,
            batch_size=batch_size,
            rows=_checked_rows(rows, batch_size),
        )

    def _split(self, split: str) -> list[TokenStream]:
        require(
            split in self._streams,
            f"data.path ({', '.join(self._config.paths)}) has no {split} split, only "
            f"{' and '.join(self._streams)}; a file named like {split}.txt would be one",
        )
        return self._streams[split]


def _total(streams: Sequence[TokenStream]) -> SplitSize:
    return SplitSize(
        documents=sum(stream.size.documents for stream in streams),
        tokens=sum(stream.size.tokens for stream in streams),
        bytes=sum(stream.size.bytes for stream in streams),
    )


def _checked_rows(rows: Sequence[int] | None, batch_size: int) -> Sequence[int]:
    require(batch_size > 0, f"batch_size must be positive, not {batch_size}")
    if rows is None:
        return range(batch_size)
    require(
        all(0 <= row < batch_size for row in rows),
        f"rows must be indices into the batch of {batch_size}, not {rows}",
    )
    return [int(row) for row in rows]
