"""Imports the libraries that only some tasks need."""

import importlib
from typing import Any

from orthoattn.errors import UserError


def optional(module: str, purpose: str) -> Any:
    """A module of the extra `tasks`, or a message that says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {module}: pip install 'orthoattn[tasks]'") from error
