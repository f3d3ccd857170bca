"""Reads sentences and their translations: from files aligned by line, or from TFDS."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath

from orthoattn.data.discovery import SPLIT_WORDS, find_files, plain_name, some_names, split_of
from orthoattn.data.files import as_path, exists, read_lines
from orthoattn.data.tfds import TfdsSource, is_tfds
from orthoattn.errors import require

logger = logging.getLogger(__name__)

_FilePair = tuple[epath.Path, epath.Path | None]


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Sources, and their targets unless there is no file of them."""

    sources: list[str]
    targets: list[str] | None

    @classmethod
    def of(cls, rows: Iterable[Sequence[str]]) -> "Parallel":
        sources, targets = [], []
        for source, target in rows:
            sources.append(source)
            targets.append(target)
        return cls(sources, targets)

    def __len__(self) -> int:
        return len(self.sources)

    def select(self, indices: np.ndarray) -> "Parallel":
        targets = self.targets and [self.targets[i] for i in indices]
        return Parallel([self.sources[i] for i in indices], targets)


def read_parallel(path: str, source: str, target: str, whole_as: str | None) -> dict[str, Parallel]:
    """The splits at a folder, a glob, one file of a pair, a pair's common stem or `tfds:NAME`."""
    if is_tfds(path):
        dataset = TfdsSource(path, whole_as)
        fields = {"translation.source": source, "translation.target": target}
        return {split: Parallel.of(dataset.texts(split, fields)) for split in dataset.splits}
    named: dict[str | None, list[_FilePair]] = {}
    for split, pair in _find_pairs(path, source.lower(), target.lower()):
        named.setdefault(split, []).append(pair)
    everything = [pair for pairs in named.values() for pair in pairs]
    if whole_as:
        named = {whole_as: named.get(whole_as, everything)}
    elif len(everything) == 1:
        named = {"train": everything}
    elif None in named and "train" in named:
        left_out = some_names([first for first, _ in named.pop(None)])
        logger.warning("%s: leaving out the files named for no split (%s)", path, left_out)
    return {
        split or "train": _read_split(split or "train", named[split], target) for split in named
    }


def _find_pairs(path: str, source: str, target: str) -> list[tuple[str | None, _FilePair]]:
    given = as_path(path)
    if exists(given.parent) and not (exists(given) and given.is_dir()):
        stem = _stem(given, source) or _stem(given, target) or plain_name(given)
        files = [
            file
            for file in sorted(given.parent.iterdir())
            if stem in (_stem(file, source), _stem(file, target))
        ]
    else:
        files = []
    root, files = (given.parent, files) if files else find_files(path)
    sources, targets = (_by_stem(files, language) for language in (source, target))
    require(
        sources,
        f"data.path: {path} has no file named like train.{source} (translation.source), only "
        f"{some_names(files)}",
    )
    for stem in targets.keys() - sources.keys():
        require(False, f"{targets[stem]} has no .{source} file beside it (translation.source)")
    return [
        (_split_of(file.parts[len(root.parts) :]), (file, targets.get(stem)))
        for stem, file in sources.items()
    ]


def _stem(file: epath.Path, language: str) -> str | None:
    """What comes before the language in `STEM.en`, `STEM.en.txt` or `STEM.en.gz`."""
    stem, _, last = plain_name(file).removesuffix(".txt").rpartition(".")
    return stem if last == language else None


def _by_stem(files: Sequence[epath.Path], language: str) -> dict[str, epath.Path]:
    found: dict[str, epath.Path] = {}
    for file in files:
        if stem := _stem(file, language):
            require(stem not in found, f"{found.get(stem)} and {file} may be one text: keep one")
            found[stem] = file
    return found


def _split_of(parts: tuple[str, ...]) -> str | None:
    """Test sets are known by more than their last word, as `test_2016_flickr` is."""
    first_word = re.split(r"[\W\d_]", parts[-1].lower())[0]
    return split_of(parts) or SPLIT_WORDS.get(first_word)


def _read_split(split: str, pairs: Sequence[_FilePair], target: str) -> Parallel:
    if split != "train" and len(pairs) > 1:
        logger.warning("The %s split joins %s", split, some_names([file for file, _ in pairs]))
    alone = [first for first, second in pairs if second is None]
    if alone:
        require(
            split != "train" and len(alone) == len(pairs),
            f"{alone[0]} has no .{target} file beside it (translation.target)",
        )
        return Parallel([line for file in alone for line in _lines(file)], None)
    return Parallel.of(row for first, second in pairs if second for row in _aligned(first, second))


def _lines(file: epath.Path) -> list[str]:
    lines = [line.strip() for line in read_lines(file)]
    require(any(lines), f"{file}: the file holds no text")
    return lines


def _aligned(first: epath.Path, second: epath.Path) -> list[tuple[str, str]]:
    sources, targets = _lines(first), _lines(second)
    common = min(len(sources), len(targets))
    require(
        not any(sources[common:] + targets[common:]),
        f"{first} has {len(sources):,} lines but {second} has {len(targets):,}; line n of one "
        "must translate line n of the other",
    )
    rows = list(zip(sources, targets, strict=False))
    if halves := [number for number, row in enumerate(rows, 1) if any(row) and not all(row)]:
        logger.warning(
            "%s and %s: %d lines are blank in only one of them, the first at line %d; check that "
            "the files are aligned",
            *(first, second.name, len(halves), halves[0]),
        )
    return [row for row in rows if any(row)]
