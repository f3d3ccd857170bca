"""The errors that the command line reports without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class UserError(ValueError):
    """A mistake in a setting, an argument or a file. The message names the cause."""


class RunError(RuntimeError):
    """A run that had to stop, although its settings were valid."""


class Diverged(RunError):
    """A run whose loss, gradient or weights became non-finite."""


class Interrupted(RunError):
    """A run that saved a checkpoint and stopped, because a signal asked it to."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless the condition holds."""
    if not condition:
        raise UserError(message)


def require_positive(section: str, config: object, *names: str) -> None:
    """Checks that the named fields of a config are above zero, where they are set."""
    for name in names:
        value = getattr(config, name)
        require(value is None or value > 0, f"{section}.{name} must be positive, not {value}")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional package, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module}, from orthoattn's extra `{extra}`: "
            f"in a clone, pip install '.[{extra}]'"
        ) from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    options = sorted(known)
    if nearest := difflib.get_close_matches(name, options, n=1):
        return f"did you mean {nearest[0]}?"
    return f"choose from {', '.join(options)}"
