"""A progress bar on stderr, for work large enough to need one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

_QUIET_BYTES = 2**21


@contextlib.contextmanager
def progress(
    description: str, size: int, *, exact: bool = True
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each number of bytes done. An inexact size shows no end."""
    if size < _QUIET_BYTES:
        yield lambda done: None
        return
    from rich import console
    from rich import progress as bars

    columns = [
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True) if exact else bars.TimeElapsedColumn(),
    ]
    stderr = console.Console(stderr=True)
    with bars.Progress(*columns, console=stderr, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=size if exact else None)
        yield lambda done: bar.advance(task, done)


def counted(blocks: Iterable[bytes], advance: Callable[[int], object]) -> Iterator[bytes]:
    """Passes blocks on, and reports the size of each once it has been dealt with."""
    for block in blocks:
        yield block
        advance(len(block))
