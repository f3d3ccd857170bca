"""Adding a variant from outside the package."""

from typing import Any

from orthoattn.errors import require, suggestion
from orthoattn.maths import penalties  # noqa: F401  (Importing it makes its table.)
from orthoattn.registry import TABLES


def register(key: str, name: str, variant: Any) -> None:
    """Makes `key=name` a valid setting, such as `model.qk=mine`; see `docs/models.md`."""
    require(key in TABLES, f"{key} takes no variants: {suggestion(key, TABLES)}")
    TABLES[key].add(**{name: variant})
