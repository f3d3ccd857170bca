"""Writing files whole, on a disk or in a bucket."""

import os

from etils import epath

from orthoattn.data import files


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    return files.absolute(files.as_path(path))


def write_whole(path: epath.Path, data: bytes) -> None:
    """A reader, or a later launch, finds either the old content or all of the new."""
    if files.is_remote(path):
        path.write_bytes(data)  # An object appears only once its upload is complete.
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
