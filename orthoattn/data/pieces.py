"""Cuts documents into pieces that can be tokenized one by one, in parallel.

`Tokenizer.encode` cuts a string at the same places as `in_pieces` cuts a stream, so a document
gets the same tokens either way.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orthoattn.data.documents import MARK

PIECE_LENGTH = 2**12
# Subword tokenizers begin a word at the space before it, so a cut there changes no token.
_LAST_WORD_ENDS = (re.compile(r".*\S(?= )", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


class Piece(NamedTuple):
    """Part of a document, and the character before it: none at the document's start."""

    text: str
    before: str


def cut(text: str, before: str = "", length: int = PIECE_LENGTH) -> list[Piece]:
    """Cuts a text into pieces of at most `length` characters, between words where it can."""
    pieces, start = [], 0
    while len(text) - start > length:
        matches = (pattern.match(text, start, start + length + 1) for pattern in _LAST_WORD_ENDS)
        end = next((match.end() for match in matches if match), start + length)
        pieces.append(Piece(text[start:end], before))
        start, before = end, text[end - 1]
    return [*pieces, Piece(text[start:], before)]


def in_pieces(blocks: Iterable[bytes]) -> Iterator[list[Piece]]:
    """The pieces of a marked stream, about a block at a time."""
    # The last piece may grow with the next block, so it waits for it.
    waiting = Piece("", "")
    for block in blocks:
        continued, *documents = block.split(MARK)
        text = waiting.text + continued.decode()
        pieces = cut(text, waiting.before) if text else []
        for document in documents:
            pieces += cut(document.decode())
        waiting = pieces.pop()
        if pieces:
            yield pieces
    if waiting.text:
        yield [waiting]
