"""The command line. Results go to stdout, and everything else to stderr."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from orthoattn.errors import Interrupted, RunError, UserError

COMMANDS = {
    "train": "train a model, or resume its work folder",
    "eval": "score a run on a split or a file",
    "generate": "sample text from a run",
    "prepare": "tokenize a corpus ahead of training",
    "compile": "see whether a run fits a TPU topology, without a TPU",
    "bench": "time attention, the train step and decoding",
    "import-hf": "turn a GPT-2 checkpoint into a work folder",
    "export": "write a run's weights or forward pass for other programs",
    "configs": "list the presets, or show one in full",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with 2 for a user's mistake, 1 for a failed run, and 128 + N after signal N."""
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "".join(f"\n  {name:<11}{text}" for name, text in COMMANDS.items())
    top = argparse.ArgumentParser(
        prog="orthoattn",
        description=f"commands:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those above")
    name = top.parse_args(argv[:1] or ["--help"]).command
    command = importlib.import_module(f"orthoattn.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        f"orthoattn {name}", description=COMMANDS[name], allow_abbrev=False
    )
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(argv[1:])
    _show_warnings()
    try:
        command.run(arguments)
    except UserError as error:
        _fail(f"error: {error}", 2)
    except Interrupted as error:
        _fail(str(error), 128 + error.signal)
    except (RunError, OSError) as error:
        _fail(f"error: {error}", 1)
    except KeyboardInterrupt:
        _fail("interrupted", 130)


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)


def _show_warnings() -> None:
    logger = logging.getLogger("orthoattn")
    logger.handlers = [_Stderr(logging.WARNING)]
    logger.propagate = False


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    jax = sys.modules.get("jax")
    if status == 1 and jax and jax.distributed.is_initialized():
        os._exit(status)  # A normal exit would wait for hosts that may be stuck or dead.
    sys.exit(status)
