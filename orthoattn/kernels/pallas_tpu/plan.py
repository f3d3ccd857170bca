"""Which logits are computed, and in what order. All of it is known before tracing.

A grid step handles one block of queries and one of keys. Its *offset* is the distance from its
first key to its first query; the offset alone says how the causal diagonal crosses it.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from orthoattn.kernels.pallas_tpu.blocks import LANES, BlockSizes, Tiling


class Tile(NamedTuple):
    """The keys and queries, within a block, of one matrix product."""

    keys: slice
    queries: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.keys.stop - self.keys.start, self.queries.stop - self.queries.start

    @property
    def offset(self) -> int:
        return self.queries.start - self.keys.start


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static description of one kernel call, over lengths padded to whole blocks."""

    sizes: BlockSizes
    block_q: int
    block_kv: int
    q_blocks: int
    kv_blocks: int
    offset: int  # The first block's.
    causal: bool
    scale: float
    interpret: bool
    band_offset: int = 0  # The offset of the first square of a T5 band.

    @functools.cached_property
    def steps(self) -> tuple[np.ndarray, np.ndarray]:
        """The query block and the key block of each grid step, row by row."""
        q_block, kv_block = np.indices((self.q_blocks, self.kv_blocks), np.int32)
        # A row that sees nothing still takes one step, to write its zeros.
        visited = self._visible(self.offset_of(q_block, kv_block)) | (kv_block == 0)
        return q_block[visited], kv_block[visited]

    def offset_of(self, q_block: np.ndarray, kv_block: np.ndarray) -> np.ndarray:
        return self.offset + q_block * self.block_q - kv_block * self.block_kv

    @functools.cached_property
    def cases(self) -> dict[int | None, int]:
        """How many steps have each offset on the diagonal; None counts the unmasked steps."""
        offsets = self.offset_of(*self.steps)
        offsets = offsets[self._visible(offsets)]
        crossed = offsets[offsets < self.block_kv - 1] if self.causal else offsets[:0]
        cases: dict[int | None, int] = {
            int(offset): int(count)
            for offset, count in zip(*np.unique(crossed, return_counts=True), strict=True)
        }
        if len(offsets) > len(crossed):
            cases[None] = len(offsets) - len(crossed)
        return cases

    def tiles(self, case: int | None, tiling: Tiling) -> list[Tile]:
        """Cuts a block into tiles, trimmed to the squares of 128 that hold a visible logit."""
        tiles = []
        for key in range(0, self.block_kv, tiling.keys):
            for query in range(0, self.block_q, tiling.queries):
                key_end = min(key + tiling.keys, self.block_kv)
                query_end = min(query + tiling.queries, self.block_q)
                if case is not None:
                    query = max(query, (key - case) // LANES * LANES)
                    key_end = min(key_end, -(-(query_end + case) // LANES) * LANES)
                if key < key_end and query < query_end:
                    tiles.append(Tile(slice(key, key_end), slice(query, query_end)))
        return tiles

    def logit_count(self, tiling: Tiling) -> int:
        """How many logits one head computes."""
        return sum(
            count * tile.shape[0] * tile.shape[1]
            for case, count in self.cases.items()
            for tile in self.tiles(case, tiling)
        )

    def _visible(self, offsets: np.ndarray) -> np.ndarray:
        return (offsets > -self.block_q) | (not self.causal)
