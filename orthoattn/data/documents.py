"""Documents as a marked stream: UTF-8 text in blocks, with the byte 0xFF before each document.

UTF-8 never holds that byte, so the stream can be hashed, measured and cut without holding a
whole document. Blocks end between characters; where they end has no effect on any result.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from etils import epath

from orthoattn.data.config import Documents
from orthoattn.data.discovery import plain_name
from orthoattn.data.files import read_chunks, read_lines
from orthoattn.errors import UserError, require, suggestion

MARK = b"\xff"
_BLOCK = 2**18
_MAX_SLACK = 2**20


def is_json_lines(path: epath.Path) -> bool:
    """Whether the file's extension says that each line is a JSON object."""
    return plain_name(path).endswith((".jsonl", ".ndjson", ".json"))


def mark_file(
    path: epath.Path, documents: Documents, text_field: str, warn: Callable[[str], None]
) -> Iterator[bytes]:
    """The marked stream of a text or JSON Lines file."""
    if is_json_lines(path):
        for text in _json_texts(path, text_field, warn):
            yield from mark_text(text, documents)
    else:
        yield from _mark(read_chunks(path) if documents == "file" else read_lines(path), documents)


def mark_text(text: str, documents: Documents) -> Iterator[bytes]:
    """The marked stream of a text in memory."""
    if documents == "file":
        return _mark((text[i : i + _BLOCK] for i in range(0, len(text), _BLOCK)), documents)
    *lines, last = text.split("\n")
    return _mark([f"{line}\n" for line in lines] + ([last] if last else []), documents)


def in_blocks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Joins short parts, so that later stages work on blocks instead of lines."""
    block = bytearray()
    for part in parts:
        block += part
        if len(block) >= _BLOCK:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


def hold_out(blocks: Iterator[bytes], size: int, fraction: float) -> Iterator[tuple[str, bytes]]:
    """Labels a marked stream of `size` bytes as `train`, and its tail as `valid`."""
    held = max(1, round(size * fraction))
    slack = min(held // 10, _MAX_SLACK)
    ahead = size - held
    for block in blocks:
        if len(block) <= ahead:
            ahead -= len(block)
            yield "train", block
            continue
        while len(block) <= ahead + slack and (more := next(blocks, b"")):
            block += more
        cut = _natural_cut(block, ahead, slack)
        if cut:
            yield "train", block[:cut]
        yield "valid", MARK + block[cut:].removeprefix(MARK)
        break
    for block in blocks:
        yield "valid", block


def _natural_cut(block: bytes, start: int, slack: int) -> int:
    """The next start of a document within reach; else of a line, a word or a character."""
    cut = start
    for boundary, after in ((MARK, 0), (b"\n", 1), (b" ", 0)):
        if (found := block.find(boundary, start, start + slack)) >= 0:
            cut = found + after
            break
    while block[cut] & 0xC0 == 0x80:
        cut -= 1
    return cut - 1 if block[cut - 1 : cut] == MARK else cut


def _mark(parts: Iterable[str], documents: Documents) -> Iterator[bytes]:
    """Marks lines, or any parts of a whole file. Blank lines stay with the text above them."""
    first, ended = True, False
    for part in parts:
        blank = part.isspace()
        if first or (ended and not blank):
            yield MARK
            first, ended, has_text = False, False, False
        has_text = has_text or not blank
        if has_text and (documents == "line" or (documents == "paragraph" and blank)):
            ended = True
        yield part.encode()


def json_rows(path: epath.Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its line number."""
    for number, line in enumerate(read_lines(path), 1):
        if line.isspace():
            continue
        where, rule = f"{path}, line {number}", "JSON Lines has one object on each line"
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"{error.msg}, column {error.pos + 1}"
            raise UserError(f"{where}: not JSON ({problem}); {rule}") from None
        except (RecursionError, ValueError):
            raise UserError(
                f"{where}: the JSON is nested too deeply, or holds too long a number"
            ) from None
        require(isinstance(row, dict), f"{where}: not a JSON object; {rule}")
        yield number, row


def json_text(row: dict[str, Any], field: str, key: str, where: str) -> str:
    """The string in the field that the setting `key` names."""
    if field not in row:
        hint = suggestion(field, row) if row else "the row is empty"
        raise UserError(f"{where}: no field {field!r} ({key}); {hint}")
    text = row[field]
    if not isinstance(text, str):
        raise UserError(f"{where}: field {field!r} must be a string, not {json.dumps(text)[:40]}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise UserError(f"{where}: {half!r} is half of a surrogate pair, not text") from None
    return text


def _json_texts(path: epath.Path, field: str, warn: Callable[[str], None]) -> Iterator[str]:
    empty, first_empty = 0, 0
    for number, row in json_rows(path):
        if text := json_text(row, field, "data.text_field", f"{path}, line {number}"):
            yield text
        else:
            empty, first_empty = empty + 1, first_empty or number
    if empty:
        warn(f"rows with empty text skipped: {empty:,}, the first on line {first_empty}")
