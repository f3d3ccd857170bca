"""Rows are windows on a token stream: shuffled for training, in order for evaluation."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from orthoattn.data import cache
from orthoattn.data.files import is_remote
from orthoattn.data.store import TokenStream

Batch = dict[str, np.ndarray]
"""`inputs`, `targets`, `segment_ids` (int32) and `weights` (float32), each [rows, seq_len]."""

_PREFETCH = 4
_REMOTE_THREADS = 64  # A remote read is nearly all waiting.


class _Window(NamedTuple):
    """`length` inputs from `start`, of which the first `context` are not scored."""

    stream: TokenStream
    start: int
    length: int
    context: int = 0


class TrainBatches(Iterator[Batch]):
    """Endless batches, read ahead in the background. Batch `s` depends only on the seed and `s`."""

    def __init__(
        self,
        streams: Sequence[TokenStream],
        weights: Sequence[float],
        *,
        separator: int,
        seq_len: int,
        batch_size: int,
        seed: int,
        start_step: int,
        rows: Sequence[int],
    ) -> None:
        import grain

        corpora = [
            _shuffled_windows(stream, seq_len, _hash(seed, index))
            for index, stream in enumerate(streams)
        ]
        windows = corpora[0] if len(corpora) == 1 else grain.MapDataset.mix(corpora, weights)

        def load(step: int) -> Batch:
            return _batch([windows[step * batch_size + row] for row in rows], seq_len, separator)

        threads = _REMOTE_THREADS if any(is_remote(stream.folder) for stream in streams) else 1
        options = grain.ReadOptions(threads, prefetch_buffer_size=max(_PREFETCH, threads))
        steps = grain.MapDataset.range(start_step, sys.maxsize // batch_size)
        self._batches = iter(steps.map(load).to_iter_dataset(options))

    def __next__(self) -> Batch:
        return next(self._batches)

    def close(self) -> None:
        """Stops reading ahead."""
        self._batches.close()


def eval_batches(
    streams: Sequence[TokenStream],
    *,
    separator: int,
    seq_len: int,
    stride: int,
    batch_size: int,
    rows: Sequence[int],
) -> Iterator[Batch]:
    """Batches in which each token of the streams is scored once, and no separator is."""
    # The last token is no input, since only a separator follows it.
    counts = [1 + max(0, -(-(len(stream) - 1 - seq_len) // stride)) for stream in streams]

    def window(index: int) -> _Window | None:
        for stream, count in zip(streams, counts, strict=True):
            if index < count:
                start = index * stride
                length = min(seq_len, len(stream) - 1 - start)
                return _Window(stream, start, length, context=seq_len - stride if index else 0)
            index -= count
        return None

    for first in range(0, sum(counts), batch_size):
        batch = _batch([window(first + row) for row in rows], seq_len, separator)
        batch["weights"][batch["targets"] == separator] = 0
        yield batch


def _shuffled_windows(stream: TokenStream, seq_len: int, seed: int) -> Any:
    """An endless Grain dataset of windows. Each epoch tiles the ring from another offset."""
    import grain
    from grain.experimental import index_shuffle

    length = len(stream)
    count = -(-length // seq_len)

    @functools.lru_cache(maxsize=16)
    def offset_and_seed(epoch: int) -> tuple[int, int]:
        offset, order = divmod(_hash(seed, epoch), 2**31)
        return offset % length, order

    def window(index: int, tile: int) -> _Window:
        offset, order = offset_and_seed(index // count)
        # Grain's shuffle loses an index when the largest is a power of two, as among 65,537
        # rows. So the largest is made odd, and a tile beyond the end is shuffled again.
        while True:
            tile = index_shuffle(tile, max_index=(count - 1) | 1, seed=order, rounds=4)
            if tile < count:
                start = tile * seq_len
                return _Window(stream, offset + start, min(seq_len, length - start))

    return grain.MapDataset.range(count).repeat().map_with_index(window)


def _hash(*numbers: int) -> int:
    """Unlike NumPy's generators, a hash is the same in every release."""
    return int(cache.digest(*map(int, numbers)), 16)


def _batch(windows: Sequence[_Window | None], seq_len: int, separator: int) -> Batch:
    inputs, targets = np.zeros((2, len(windows), seq_len), np.int32)
    weights = np.zeros(inputs.shape, np.float32)
    real = np.zeros(inputs.shape, bool)
    for row, window in enumerate(windows):
        if window is not None:
            tokens = window.stream.read(window.start, window.length + 1)
            inputs[row, : window.length] = tokens[:-1]
            targets[row, : window.length] = tokens[1:]
            weights[row, window.context : window.length] = 1
            real[row, : window.length] = True
    starts = inputs == separator
    starts[:, 0] = True
    segment_ids = np.cumsum(starts, axis=1, dtype=np.int32) * real
    return {"inputs": inputs, "targets": targets, "segment_ids": segment_ids, "weights": weights}
