"""Reads files as people save them: gzipped, with a BOM, in UTF-16, with any line ends."""

import codecs
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import IO, Any, cast

from etils import epath

from orthoattn.errors import UserError

MAX_LINE = 2**26  # Characters, for the readers that must hold a whole line.
_CHUNK = 2**18

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

# Undecodable bytes are read as NUL, so that one search finds them and binary data, by line.
_AS_NUL = "orthoattn-nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", cast(UnicodeDecodeError, error).end))


def as_path(path: epath.PathLike) -> epath.Path:
    """A local or remote path, with `~` expanded."""
    return epath.Path(path).expanduser()


def absolute(path: epath.Path) -> epath.Path:
    """The path from the root. epath's `resolve` alone takes `gs://` for a relative folder."""
    return path if is_remote(path) else path.resolve()


def is_remote(path: epath.PathLike) -> bool:
    """Whether the path is in an object store."""
    return "://" in str(path)


def exists(path: epath.Path) -> bool:
    """Whether the path exists. A store that is out of reach is an error that names it."""
    try:
        return path.exists()
    except ImportError as error:
        extra = ": install orthoattn[gcs]" if str(path).startswith("gs://") else f" ({error})"
        raise UserError(f"{path} needs a package that is not installed{extra}") from error
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: epath.Path, error: OSError) -> UserError:
    """The error to raise for a path that the system would not read."""
    return UserError(f"{path}: cannot be read ({error.strerror or error})")


@contextlib.contextmanager
def open_binary(path: epath.Path) -> Iterator[IO[bytes]]:
    """Opens a file, unpacking it if its content is gzip. A failure to read names the file."""
    try:
        with cast(IO[bytes], path.open("rb")) as file:
            if _first_bytes(file).startswith(b"\x1f\x8b"):
                with gzip.GzipFile(fileobj=file, mode="rb") as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path}: the gzip data is damaged or cut short ({error})") from error
    except OSError as error:
        raise unreadable(path, error) from error


def read_chunks(path: epath.Path) -> Iterator[str]:
    """The text of a file with LF line ends, in parts of bounded size."""
    line = 1
    with _open_text(path) as file:
        while chunk := file.read(_CHUNK):
            if (position := chunk.find("\0")) >= 0:
                raise _not_text(path, line + chunk.count("\n", 0, position))
            line += chunk.count("\n")
            yield chunk


def read_lines(path: epath.Path) -> Iterator[str]:
    """The lines of a file, each with its LF (which the last one may lack)."""
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if "\0" in line:
                raise _not_text(path, number)
            if len(line) > MAX_LINE and not line.endswith("\n"):
                raise UserError(f"{path}, line {number}: longer than {MAX_LINE:,} characters")
            yield line


def read_versioned(path: epath.Path, version: int) -> dict[str, Any]:
    """Reads one of our own JSON files, and refuses a format that this release does not know."""
    try:
        content = json.loads(path.read_bytes())
        found = content["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or unreadable ({error})") from error
    if found != version:
        raise UserError(
            f"{path} has format_version {found}, but this release of orthoattn reads {version}"
        )
    return content


@contextlib.contextmanager
def _open_text(path: epath.Path) -> Iterator[IO[str]]:
    with open_binary(path) as file:
        start = _first_bytes(file)
        marked = (name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark))
        with io.TextIOWrapper(file, encoding=next(marked, "utf-8-sig"), errors=_AS_NUL) as text:
            yield text


def _first_bytes(file: IO[bytes]) -> bytes:
    start = file.read(4)
    file.seek(0)
    return start


def _not_text(path: epath.Path, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: not UTF-8 text, or holds a NUL. If the file is in another encoding, "
        "save it as UTF-8; if it is an archive other than gzip, unpack it; if it is binary, "
        "leave it out"
    )
