"""Examples with one label each, whatever their inputs are."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from orthoattn.data import cache
from orthoattn.data.batches import Batch
from orthoattn.data.examples.dataset import Examples, report_truncation
from orthoattn.data.tfds import TfdsSource, as_text
from orthoattn.data.tokenizers import Tokenizer
from orthoattn.errors import UserError, require

logger = logging.getLogger(__name__)

Label = str | float
_FEW_CLASSES = 50


class Example(NamedTuple):
    """`origin` says where it was read, such as a file and a line."""

    input: Any
    label: Label | None
    origin: str


Splits = dict[str, list[Example]]


class Inputs(NamedTuple):
    """The inputs of a split: a function from indices to arrays, a hash, and which are too long."""

    take: Callable[[np.ndarray], Batch]
    fingerprint: str
    truncated: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class LabelSpace:
    """How labels become targets: the index of a class or, without classes, a standard score."""

    classes: Sequence[str] | None = None
    mean: float = 0.0
    scale: float = 1.0

    @property
    def num_outputs(self) -> int:
        return len(self.classes) if self.classes else 1

    def targets(self, labels: Sequence[Any], origins: Sequence[str]) -> np.ndarray:
        if self.classes is None:
            return ((np.array(labels, float) - self.mean) / self.scale).astype(np.float32)
        indices = {name: index for index, name in enumerate(self.classes)}
        for label, origin in zip(labels, origins, strict=True):
            if label not in indices:
                known = ", ".join(map(repr, self.classes[:12])) + ", ..." * (len(indices) > 12)
                raise UserError(f"{origin}: the label {label!r} is none of the classes {known}")
        return np.array([indices[label] for label in labels], np.int32)


@dataclasses.dataclass(frozen=True)
class Labelled:
    """A split. One without labels has zeros for targets."""

    inputs: Inputs
    labels: list[Any] | None
    origins: list[str]
    space: LabelSpace

    def __len__(self) -> int:
        return len(self.origins)

    @functools.cached_property
    def targets(self) -> np.ndarray:
        if self.labels is None:
            return np.zeros(len(self), np.int32 if self.space.classes else np.float32)
        return self.space.targets(self.labels, self.origins)

    def take(self, indices: np.ndarray) -> Batch:
        weights = np.ones(len(indices), np.float32)
        return {**self.inputs.take(indices), "targets": self.targets[indices], "weights": weights}


def select(examples: list[Example], indices: np.ndarray) -> list[Example]:
    return [examples[index] for index in indices]


def label_space(splits: Mapping[str, Sequence[Example]]) -> LabelSpace:
    """That of the train split, before anything is held out of it."""
    if "train" not in splits:
        return LabelSpace()  # Only a trained run reads such data, and it brings its own.
    examples = splits["train"]
    labels = _labels(examples)
    if labels is None:
        raise UserError(f"{examples[0].origin}: the examples to train on have no labels")
    if not isinstance(labels[0], str):
        return LabelSpace(None, float(np.mean(labels)), float(np.std(labels)) or 1.0)
    first_seen = {str(example.label): example.origin for example in reversed(examples)}
    require(
        len(first_seen) > 1,
        f"{examples[0].origin}: every example to train on has the label {labels[0]!r}",
    )
    require(
        len(first_seen) <= max(_FEW_CLASSES, len(labels) // 2),
        f"{examples[0].origin}: {len(labels):,} examples have {len(first_seen):,} different "
        "labels. If they are quantities, set examples.regression=true; if not, check "
        "examples.label_field",
    )
    _report_lookalikes(first_seen)
    return LabelSpace(sorted(first_seen))


def labelled_examples(
    path: str,
    splits: Splits,
    space: LabelSpace,
    prepare: Callable[[list[Any]], Inputs],
    tokenizer: Tokenizer | None = None,
) -> Examples[Labelled]:
    """A dataset whose inputs `prepare` makes, one split at a time."""
    rows = {}
    for name, examples in splits.items():
        require(examples, f"data.path: {path} has no examples in its {name} split")
        inputs = prepare([example.input for example in examples])
        rows[name] = Labelled(inputs, _labels(examples), [e.origin for e in examples], space)
        if "train" in splits:
            _ = rows[name].targets  # An unknown label is refused now, not at the first validation.
        if inputs.truncated is not None:
            report_truncation(name, inputs.truncated)
    content = {name: [split.inputs.fingerprint, split.labels] for name, split in rows.items()}
    fingerprint = cache.digest(content, tokenizer and tokenizer.fingerprint)
    return Examples(path=path, splits=rows, fingerprint=fingerprint, tokenizer=tokenizer)


def tfds_examples(
    source: TfdsSource, fields: Mapping[str, str], label_field: str, *, regression: bool = False
) -> Splits:
    """Examples whose input is the list of the values of `fields`."""
    key = "examples.label_field"
    names = getattr(source.feature(key, label_field), "names", None)

    def label(value: Any, origin: str) -> Label | None:
        require(np.ndim(value) == 0, f"{origin}: {key}={label_field} is not a single value")
        if names is not None and value < 0:  # How TFDS marks a label that is kept secret.
            return None
        if isinstance(value, bytes | str):
            require(not regression, f"{origin}: {key}={label_field} is not a number")
            return as_text(value, key, origin)
        return float(value) if regression else names[value] if names else str(value)

    return {
        split: [
            Example(values, label(last, origin), origin)
            for origin, (*values, last) in source.rows(split, {**fields, key: label_field})
        ]
        for split in source.splits
    }


def _labels(examples: Sequence[Example]) -> list[Any] | None:
    lacking = [example.origin for example in examples if example.label is None]
    if len(lacking) == len(examples):
        return None
    if lacking:
        raise UserError(
            f"{lacking[0]}: the label is missing, as in {len(lacking):,} of the split's "
            f"{len(examples):,} examples; label them or remove them"
        )
    return [example.label for example in examples]


def _report_lookalikes(first_seen: Mapping[str, str]) -> None:
    spellings: dict[str, str] = {}
    for label in sorted(first_seen):
        other = spellings.setdefault(label.casefold().removesuffix(".0"), label)
        if other != label:
            logger.warning(
                "The labels %r (%s) and %r (%s) are different classes; if they mean the same, "
                "spell them alike",
                *(label, first_seen[label], other, first_seen[other]),
            )
