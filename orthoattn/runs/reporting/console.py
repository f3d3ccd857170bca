"""What a person sees while a run trains. It all goes to stderr."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator

from jax.sharding import Mesh
from rich import progress
from rich.console import Console

from orthoattn.data import splits
from orthoattn.runs import hosts
from orthoattn.runs.config import Config
from orthoattn.runs.reporting.logs import Row
from orthoattn.settings import field_names
from orthoattn.training.state import TrainState, count

_quiet = contextvars.ContextVar("quiet", default=False)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides the summaries and progress of the runs inside."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def console() -> Console:
    """Prints paths and samples as they are, never as markup."""
    return Console(
        stderr=True,
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
        quiet=_quiet.get() or not hosts.is_first(),
    )


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            console().print(printable(record.getMessage()))


@contextlib.contextmanager
def showing_splits() -> Iterator[None]:
    """Prints which files go to which split, as soon as that is decided."""
    logger, printer = splits.logger, _Printer()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)


def describe_model(config: Config) -> str:
    model = config.model
    layers = f"{model.num_layers} layers of " * model.uses("num_layers")
    text = f"{model.network}, {layers}width {model.d_model}"
    if model.uses("attention"):
        text += f", {model.num_heads} heads, {model.attention}, position {model.position}"
    if model.uses("qk"):
        text += f", QK {model.qk if isinstance(model.qk, str) else '/'.join(model.qk)}"
    parts = (x for x in field_names(model.extras) if not x.endswith(("_rate", "_start")))
    on = [x for x in parts if getattr(model.extras, x)]
    if on := list(filter(model.uses, on)):
        text += f" with {', '.join(on)} (more than the plain formula)"
    return text


def describe_mesh(mesh: Mesh) -> str:
    axes = " ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    return f"{axes} on {mesh.size} x {mesh.devices.flat[0].device_kind}"


def print_summary(
    config: Config, state: TrainState, mesh: Mesh, backends: tuple[str, ...], step: int
) -> None:
    lines = {
        "model": describe_model(config),
        "parameters": f"{count(state.params):,} trained, {count(state.frozen):,} frozen",
        "mesh": describe_mesh(mesh),
        "attention backend": ", ".join(backends) or "none (no kernel serves this model)",
        "steps": f"{config.train.steps:,}" + f", resuming after step {step}" * (step > 0),
    }
    for name, text in lines.items():
        console().print(f"{name:<18}{text}")


def describe_row(row: Row) -> str:
    shown = {
        "loss": "loss {:.4f}",
        "grad_norm": "gradient {:.2f}",
        "tokens_per_second": "{:,.0f} tokens/s",
    }
    shown |= {name: f"{name} {{:.4f}}" for name in row if name.startswith("valid_")}
    return "  ".join(shown[k].format(row[k]) for k in shown if isinstance(row.get(k), float))


@contextlib.contextmanager
def progress_bar(start: int, total: int) -> Iterator[Callable[[int, Row | None], None]]:
    """Yields `show(step, row)`. Where a bar cannot be redrawn, each row is a line."""
    screen = console()
    columns = (
        progress.BarColumn(24),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
    )
    if screen.is_jupyter:  # Rich would need ipywidgets; a line now and then does as well.
        yield _sparse_lines(screen, total)
        return
    with progress.Progress(
        *columns, console=screen, refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", completed=start, total=total)

        def show(step: int, row: Row | None) -> None:
            training = row is not None and "loss" in row
            bar.update(
                task, completed=step, description=describe_row(row) if row and training else None
            )
            if row and not (training and screen.is_terminal):
                screen.print(f"step {step}/{total}  {describe_row(row)}")

        yield show


def _sparse_lines(screen: Console, total: int) -> Callable[[int, Row | None], None]:
    shown = 0

    def show(step: int, row: Row | None) -> None:
        nonlocal shown
        if row and (step == total or step - shown >= total / 4):
            screen.print(f"step {step}/{total}  {describe_row(row)}")
            shown = step

    return show


def printable(text: str) -> str:
    """A sample may hold control characters, which a terminal would obey."""
    return "".join(
        c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text
    )
