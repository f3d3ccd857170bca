"""Reads named columns from CSV, TSV and JSON Lines, with each row's line number."""

import csv
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from orthoattn.data.discovery import plain_name
from orthoattn.data.documents import is_json_lines, json_rows, json_text
from orthoattn.data.examples.config import Quoting
from orthoattn.data.files import MAX_LINE, read_lines
from orthoattn.errors import UserError, require, suggestion

logger = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
_HEADER_LINES = 50


class Row(NamedTuple):
    """The texts of a row, and its label unless that is empty or has no column."""

    line: int
    texts: tuple[str, ...]
    label: str | None


class Columns(NamedTuple):
    """The columns to read. `texts` is keyed by what named them, for messages."""

    texts: Mapping[str, str]
    label: str
    needs_label: bool
    label_key: str = "examples.label_field"


class Header(NamedTuple):
    """Line 0 stands for a file that has no header of its own."""

    line: int
    delimiter: str
    names: Sequence[str]


def read_table(path: epath.Path, columns: Columns, quoting: Quoting = "auto") -> list[Row]:
    """Every row that is not blank. The extension tells JSON Lines; the header, the delimiter."""
    if is_json_lines(path):
        rows = list(_json(path, columns))
        require(rows, f"{path}: the file holds no rows")
        return rows
    return read_delimited(path, columns, find_header(path, columns), quoting)


def find_header(path: epath.Path, columns: Columns, delimiters: str = DELIMITERS) -> Header:
    """The first line with the most of the wanted names. What is above it is a title."""
    lines = list(itertools.islice(read_lines(path), _HEADER_LINES))
    if not plain_name(path).endswith(".tsv"):  # A single column shows no delimiter.
        delimiters = "".join(sorted(delimiters, key=lambda delimiter: delimiter != ","))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    candidates = [
        Header(number, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for number, line in enumerate(lines, 1)
        if line.strip(f"{DELIMITERS} \n")
        for delimiter in delimiters
    ]
    require(candidates, f"{path}: the file holds no rows")
    wanted = {_plain(name) for name in (*columns.texts.values(), columns.label)}

    def matches(header: Header) -> int:
        return len(wanted.intersection(map(_plain, header.names)))

    header = max(candidates, key=matches)
    if not matches(header):
        header = max(candidates[: len(delimiters)], key=lambda header: len(header.names))
    _positions(path, columns, header)
    if header.line > candidates[0].line:
        logger.warning("%s: skipping what is above the header on line %d", path, header.line)
    return header


def read_delimited(
    path: epath.Path, columns: Columns, header: Header, quoting: Quoting
) -> list[Row]:
    """The rows below a header."""

    def read(quoted: bool) -> list[Row]:
        rows = list(_rows(path, columns, header, quoted))
        require(rows, f"{path}: the file holds no rows below its header")
        return rows

    if quoting != "auto" or header.delimiter != "\t":
        return read(quoted=quoting != "none")
    # Spreadsheets quote the cells of a TSV file, and most other programs do not.
    try:
        quoted = read(quoted=True)
    except UserError:
        return read(quoted=False)
    try:
        plain = read(quoted=False)
    except UserError:
        return quoted
    if len(plain) != len(quoted):
        starts = {row.line for row in quoted}
        line = next((row.line for row in plain if row.line not in starts), header.line)
        raise UserError(
            f"{path}, line {line}: this is a row of its own, or part of a quoted cell above. Set "
            f"examples.quoting=none for {len(plain):,} rows, or csv for {len(quoted):,}"
        )
    return quoted


def _rows(path: epath.Path, columns: Columns, header: Header, quoted: bool) -> Iterator[Row]:
    positions, label_position = _positions(path, columns, header)
    least, width = max(*positions, label_position or 0) + 1, len(_trimmed(header.names))
    names = [_plain(header.names[position]) for position in positions]
    for line, cells in _records(path, header, quoted):
        if not (filled := len(_trimmed(cells))):
            continue
        if filled > width or len(cells) < least:
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells, but there are {width} columns. A text "
                f"cannot hold {header.delimiter!r} or a line break unless it is quoted"
            )
        texts = tuple(cells[position].strip() for position in positions)
        label = None if label_position is None else cells[label_position].strip() or None
        if label and _plain(label) == _plain(columns.label):
            repeated = [_plain(text) for text in texts] == names
            require(not repeated, f"{path}, line {line}: the header is repeated; remove it")
        yield Row(line, texts, label)


def _records(path: epath.Path, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(read_lines(path), header.line, None)
    if not quoted:
        for number, line in enumerate(lines, header.line + 1):
            yield number, line.removesuffix("\n").split(header.delimiter)
        return
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=True)
    start = header.line + 1
    try:
        for cells in reader:
            yield start, cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start}: a quoted cell does not end properly ({error}). Double the "
            "quotes within it or, if quotes are ordinary characters, set examples.quoting=none"
        ) from None


def _positions(path: epath.Path, columns: Columns, header: Header) -> tuple[list[int], int | None]:
    def position(key: str, name: str, needed: bool = True) -> int | None:
        where = f"{path}, line {header.line}"
        found = _matching(name, header.names)
        require(len(found) < 2, f"{where}: {len(found)} columns are named {name!r} ({key})")
        if needed and not found:
            hint = suggestion(name, (cell.strip()[:40] for cell in header.names[:30]))
            raise UserError(f"{where}: the header has no column {name!r} ({key}); {hint}")
        return found[0] if found else None

    texts = [position(key, name) or 0 for key, name in columns.texts.items()]
    return texts, position(columns.label_key, columns.label, columns.needs_label)


def _json(path: epath.Path, columns: Columns) -> Iterator[Row]:
    for line, row in json_rows(path):
        where = f"{path}, line {line}"
        texts = (json_text(row, _field(row, n), key, where) for key, n in columns.texts.items())
        field = _field(row, columns.label)
        label = row.get(field)
        if isinstance(label, str) or (columns.needs_label and field not in row):
            label = json_text(row, field, columns.label_key, where).strip()
        elif label is not None:
            require(
                not isinstance(label, list | dict),
                f"{where}: field {field!r} must be one label, not {json.dumps(label)[:40]}",
            )
            # JSON has one kind of number, so 1.0 is the class 1.
            label = json.dumps(label).removesuffix(".0")
        yield Row(line, tuple(text.strip() for text in texts), label or None)


def _field(row: Mapping[str, Any], name: str) -> str:
    found = [] if name in row else _matching(name, list(row))
    return list(row)[found[0]] if len(found) == 1 else name


def _matching(name: str, names: Iterable[str]) -> list[int]:
    """Where a name stands: spelt exactly or, failing that, in another case or spacing."""
    loose = [(i, other) for i, other in enumerate(names) if _plain(other) == _plain(name)]
    return [i for i, other in loose if other == name] or [i for i, _ in loose]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.strip('" \ufeff')).casefold()


def _trimmed(cells: Sequence[str]) -> Sequence[str]:
    """Without the empty cells that spreadsheets leave at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
