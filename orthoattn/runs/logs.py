"""A run's metrics: `metrics.jsonl` is the record, which TensorBoard and W&B mirror."""

import contextlib
import json
import logging
import math
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from orthoattn.data.files import is_remote
from orthoattn.errors import UserError
from orthoattn.runs.config import Config
from orthoattn.runs.files import write_whole

Row = dict[str, Any]
_UPLOAD_SECONDS = 30
_log = logging.getLogger(__name__)


def read_metrics(workdir: epath.Path) -> list[Row]:
    path = workdir / "metrics.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            if number < len(lines):  # A killed run may well cut its last line short.
                _log.warning("%s, line %d: skipping a damaged row", path, number)
    return rows


def best_step(rows: list[Row]) -> int | None:
    """The step with the lowest validation loss."""
    scored = [row for row in rows if row.get("valid_loss") is not None]
    return min(scored, key=lambda row: row["valid_loss"])["step"] if scored else None


def as_row(step: int, metrics: dict[str, Any]) -> Row:
    """Plain JSON, with a vector spread over numbered keys and null for what is not finite."""
    flat = {}
    for name, value in metrics.items():
        value = np.asarray(value).tolist()
        is_vector = isinstance(value, list)
        flat |= {f"{name}_{i}": x for i, x in enumerate(value)} if is_vector else {name: value}
    return {"step": step} | {name: x if math.isfinite(x) else None for name, x in flat.items()}


class _GrowingFile:
    """Appends on a disk. A bucket cannot, so there it sends the whole content now and then."""

    def __init__(self, path: epath.Path, content: bytes) -> None:
        self._path, self._content = path, bytearray(content)
        self._sent = time.monotonic()
        write_whole(path, content)

    def append(self, data: bytes) -> None:
        if is_remote(self._path):
            self._content += data
            if time.monotonic() - self._sent > _UPLOAD_SECONDS:
                self.sync()
        else:
            with open(self._path, "ab") as file:
                file.write(data)

    def sync(self) -> None:
        if is_remote(self._path):
            write_whole(self._path, bytes(self._content))
            self._sent = time.monotonic()
        else:
            with open(self._path, "ab") as file:
                os.fsync(file.fileno())


class MetricsLog:
    """Rewrites the logs to hold just `rows`, so that a step that is run again is logged once."""

    def __init__(self, workdir: epath.Path, rows: list[Row]) -> None:
        self._lines = _GrowingFile(workdir / "metrics.jsonl", b"".join(map(_json_line, rows)))
        folder = workdir / "tensorboard"
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.orthoattn"):
            old.unlink()
        path = folder / f"events.out.tfevents.{int(time.time())}.orthoattn"
        self._events = _GrowingFile(path, b"".join(map(_event, [None, *rows])))

    def write(self, row: Row) -> None:
        self._lines.append(_json_line(row))
        self._events.append(_event(row))

    def sync(self) -> None:
        self._lines.sync()
        self._events.sync()


def _json_line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _event(row: Row | None) -> bytes:
    """One record of an event file, or its header. `SummaryWriter` itself can only append."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time())
    if row is None:
        event.file_version = "brain.Event:2"
    else:
        event.step = row["step"]
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                event.summary.value.add(tag=name, simple_value=value)
    data = event.SerializeToString()
    fields = len(data).to_bytes(8, "little"), data
    return b"".join(x + masked_crc32c(x).to_bytes(4, "little") for x in fields)


@contextlib.contextmanager
def weights_and_biases(config: Config, workdir: epath.Path) -> Iterator[Any]:
    """Yields a function that sends a row. The launches of one work folder form a group."""
    try:
        import wandb
    except ImportError as error:
        raise UserError("log.wandb_project needs the extra: pip install '.[wandb]'") from error
    with wandb.init(
        project=config.log.wandb_project,
        name=workdir.name,
        group=f"{workdir.name}-{uuid.uuid5(uuid.NAMESPACE_URL, str(workdir)).hex[:8]}",
        config=config.flat(),
        dir=tempfile.gettempdir() if is_remote(workdir) else os.fspath(workdir),
    ) as run:
        yield lambda row: run.log({k: v for k, v in row.items() if k != "step"}, step=row["step"])
