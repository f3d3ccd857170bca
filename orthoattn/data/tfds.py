"""Reads `tfds:NAME`."""

PREFIX = "tfds:"


def is_tfds(path: str) -> bool:
    return path.startswith(PREFIX)
