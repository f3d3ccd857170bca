"""Labelled texts and pairs of texts: from tables or TFDS to rows of tokens."""

import logging
import math
import re
from collections.abc import Sequence

import numpy as np
from etils import epath

from orthoattn.data.batches import Batch
from orthoattn.data.config import DataConfig
from orthoattn.data.discovery import find_splits
from orthoattn.data.examples.config import ExamplesConfig
from orthoattn.data.examples.dataset import Examples
from orthoattn.data.examples.encoding import encode, hash_texts, tokenizer_for
from orthoattn.data.examples.labelled import (
    Example,
    Inputs,
    Labelled,
    LabelSpace,
    Splits,
    labelled_examples,
    tfds_examples,
)
from orthoattn.data.examples.tables import Columns, Row, read_table
from orthoattn.data.tfds import TfdsSource, as_text, is_tfds
from orthoattn.data.tokenizers import Tokenizer
from orthoattn.errors import require

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


def read_labelled_text(
    path: str, text_field: str, config: ExamplesConfig, whole_as: str | None = None
) -> Splits:
    """Examples whose input is a tuple of one text or two."""
    fields = {"data.text_field": text_field}
    if config.pair_field:
        fields["examples.pair_field"] = config.pair_field
    names = [*fields.values(), config.label_field]
    require(
        len(set(names)) == len(names),
        f"{', '.join(fields)} and examples.label_field must differ, but are {', '.join(names)}",
    )
    if is_tfds(path):
        config.report_unused(path, "quoting")
        source = TfdsSource(path, whole_as)
        splits = tfds_examples(source, fields, config.label_field, regression=config.regression)
        return {name: decoded(examples, list(fields)) for name, examples in splits.items()}
    splits = {}
    for split, files in find_splits(path, whole_as).items():
        columns = Columns(fields, config.label_field, needs_label=not whole_as and split != "test")
        splits[split] = [
            example
            for file in files
            for example in as_examples(
                file, read_table(file, columns, config.quoting), config.regression
            )
        ]
    return splits


def decoded(examples: Sequence[Example], keys: Sequence[str]) -> list[Example]:
    """TFDS's examples with their first values, which `keys` named, as texts."""

    def texts(example: Example) -> tuple[str, ...]:
        pairs = zip(keys, example.input, strict=False)
        return tuple(as_text(value, key, example.origin).strip() for key, value in pairs)

    return [example._replace(input=texts(example)) for example in examples]


def as_examples(file: epath.Path, rows: Sequence[Row], regression: bool) -> list[Example]:
    """One file's rows, with their labels as numbers if need be."""
    if empty := [row.line for row in rows if not all(row.texts)]:
        logger.warning(
            "%s: rows with an empty text kept: %d, the first on line %d", file, len(empty), empty[0]
        )
    labels = [row.label for row in rows if row.label and regression]
    # 1,234 could be either, so some other label must show that the comma is a decimal one.
    decimal_comma = not any("." in label for label in labels) and any(
        "," in label and not _MAYBE_THOUSANDS.fullmatch(label) for label in labels
    )
    examples = []
    for line, texts, label in rows:
        origin = f"{file}, line {line}"
        value = _number(label, decimal_comma, origin) if label and regression else label
        examples.append(Example(texts, value, origin))
    return examples


def text_examples(
    splits: Splits, space: LabelSpace, config: DataConfig, tokenizer: Tokenizer | None
) -> Examples[Labelled]:
    """A row is `separator text`, or `separator text separator pair`, and then padding."""
    train = [text for example in splits.get("train", ()) for text in example.input]
    chosen = tokenizer or tokenizer_for(config, [train])
    return labelled_examples(
        config.paths[0], splits, space, lambda texts: _token_rows(texts, chosen, config), chosen
    )


def _number(label: str, decimal_comma: bool, origin: str) -> float:
    text = label.replace("−", "-").replace(",", "." if decimal_comma else ",")
    require(
        _NUMBER.fullmatch(text) and math.isfinite(float(text)),
        f"{origin}: the label {label!r} is not a plain number, such as -1234.5",
    )
    return float(text)


def _token_rows(texts: list[tuple[str, ...]], tokenizer: Tokenizer, config: DataConfig) -> Inputs:
    columns = list(zip(*texts, strict=True))
    sides = [encode(column, tokenizer, config) for column in columns]
    room = config.seq_len - len(sides)
    require(
        room >= len(sides), f"data.seq_len must be at least {2 * len(sides)} to hold an example"
    )

    def take(indices: np.ndarray) -> Batch:
        inputs, segment_ids = np.zeros((2, len(indices), config.seq_len), np.int32)
        for row, index in enumerate(indices):
            first, *rest = (side[index] for side in sides)
            # The longer text of a pair is cut first.
            first = first[: max(room - sum(map(len, rest)), room // 2)]
            parts = [x for text in (first, *rest) for x in ([tokenizer.separator], text)]
            tokens = np.concatenate(parts)[: config.seq_len]
            inputs[row, : len(tokens)], segment_ids[row, : len(tokens)] = tokens, 1
        return {"inputs": inputs, "segment_ids": segment_ids}

    truncated = np.sum([side.lengths for side in sides], axis=0) > room
    return Inputs(take, "".join(map(hash_texts, columns)), truncated)
