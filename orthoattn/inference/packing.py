"""Lays texts out in rows of a few fixed shapes, as trees where they may share their beginnings."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

Text = tuple[int, ...]

_NARROWEST_ROW = 256  # Short texts fill it well, and attention is still a small part of the cost.
_NARROWEST_ALONE, _NARROWEST_WITH_TREES = 32, 512
_WIDEST_TREE = 4096  # A tree's mask is quadratic in the width.
_TRUNK_SHARE = 16  # Small trees pack better, so one ends where that repeats under 1/16 of it.
_WORTH_SHARING = 0.9  # With more tokens left than this, the faster kernels of plain rows win.


class Rows(NamedTuple):
    """The tokens, and their `TreeContext` or else their segment ids."""

    tokens: Int[np.ndarray, "batch width"]
    segment_ids: Int[np.ndarray, "batch width"]
    positions: Int[np.ndarray, "batch width"]
    parents: Int[np.ndarray, "batch width"]
    ends: Int[np.ndarray, "batch width"]


class Batch(NamedTuple):
    rows: Rows
    has_trees: bool
    places: dict[Text, Int[np.ndarray, "length"]]  # Of each text's tokens, in the flattened rows.


@dataclasses.dataclass
class _Tree:
    texts: list[Text]
    size: int  # Its distinct beginnings, which take a token each.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packer:
    """A row's width is a power of two or `max_length`, and decides its batch's shape.

    Attributes:
      max_length: The most tokens in a text.
      batch_tokens: How many tokens a device reads at once, unless one row is longer.
      devices: How many share a batch's rows.
      packs: Whether the model keeps the segments of a row apart.
      shares: Whether it also reads a `TreeContext`.
    """

    max_length: int
    batch_tokens: int
    devices: int = 1
    packs: bool = True
    shares: bool = True

    def batches(self, texts: Sequence[Text]) -> Iterator[Batch]:
        short = [text for text in texts if len(text) < _WIDEST_TREE] if self.shares else []
        trees = self._trees(short)
        if sum(tree.size for tree in trees) < _WORTH_SHARING * sum(map(len, short)):
            yield from self._batches(trees, has_trees=True)
            texts = [text for text in texts if len(text) >= _WIDEST_TREE]
        yield from self._batches([_Tree([text], len(text)) for text in texts], has_trees=False)

    def _trees(self, texts: list[Text]) -> list[_Tree]:
        """In sorted order, a text shares the most with the one before it."""
        trees: list[_Tree] = []
        for text in sorted(texts):
            shared = _shared(trees[-1].texts[-1], text) if trees else 0
            widest = min(round_up(max(2 * len(text), self.batch_tokens)), _WIDEST_TREE)
            size = trees[-1].size if trees else 0
            if trees and size < _TRUNK_SHARE * shared and size + len(text) - shared <= widest:
                trees[-1].texts.append(text)
                trees[-1].size += len(text) - shared
            else:
                trees.append(_Tree([text], len(text)))
        return trees

    def _batches(self, trees: list[_Tree], *, has_trees: bool) -> Iterator[Batch]:
        for width, rows in self._rows(trees, has_trees=has_trees).items():
            needed = round_up(math.ceil(len(rows) / self.devices))
            count = self.devices * min(math.ceil(self.batch_tokens / width), needed)
            for first in range(0, len(rows), count):
                yield _laid_out(rows[first : first + count], (count, width), has_trees=has_trees)

    def _rows(self, trees: list[_Tree], *, has_trees: bool) -> dict[int, list[list[Text]]]:
        """The rows of each width. Largest first, each tree joins the fullest row that has room."""
        rows: dict[int, list[list[Text]]] = collections.defaultdict(list)
        rooms: list[tuple[int, int, int]] = []  # Free places, width and index, in order.
        narrowest = _NARROWEST_ROW if self.packs else _NARROWEST_ALONE
        narrowest = min(_NARROWEST_WITH_TREES if has_trees else narrowest, self.batch_tokens)
        for tree in sorted(trees, key=lambda tree: tree.size, reverse=True):
            if (fitting := bisect.bisect_left(rooms, (tree.size,))) < len(rooms):
                room, width, index = rooms.pop(fitting)
            else:
                width = round_up(max(tree.size, narrowest))
                room = width = width if has_trees else min(width, self.max_length)
                index = len(rows[width])
                rows[width].append([])
            rows[width][index] += tree.texts
            if self.packs:
                bisect.insort(rooms, (room - tree.size, width, index))
        return rows


def _laid_out(texts: list[list[Text]], shape: tuple[int, int], *, has_trees: bool) -> Batch:
    rows, places = Rows(*np.zeros((len(Rows._fields), *shape), np.int32)), {}
    for row, row_texts in enumerate(texts):
        end, path, before = 0, np.zeros(0, int), Text()
        for segment, text in enumerate(sorted(row_texts), 1):
            shared = _shared(before, text) if has_trees else 0
            new = np.arange(end, end := end + len(text) - shared)
            path, before = np.append(path[:shared], new), text
            rows.tokens[row, new], rows.segment_ids[row, new] = text[shared:], segment
            rows.positions[row, path], rows.ends[row, path] = np.arange(len(text)), end
            rows.parents[row, path[1:]] = path[:-1]
            places[text] = row * shape[1] + path
    return Batch(rows, has_trees, places)


def _shared(a: Text, b: Text) -> int:
    """The length of their common beginning."""
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def round_up(size: int) -> int:
    """To a power of two, so that a few compiled programs serve all sizes."""
    return 1 << max(size - 1, 0).bit_length()
