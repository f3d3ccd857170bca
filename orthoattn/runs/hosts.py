"""Several processes as one run: joining them, agreeing, and stopping together."""

import contextlib
import dataclasses
import json
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils

from orthoattn.errors import RunError, UserError, require, require_positive

_MESSAGE_BYTES = 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistributedConfig:
    """Either a `cluster` that JAX can detect, or a `coordinator` with this process's place."""

    cluster: Literal["none", "tpu", "slurm"] = "none"
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    timeout: int = 100

    def __post_init__(self) -> None:
        require_positive("distributed", self, "num_processes", "timeout")
        given = [x is not None for x in (self.coordinator, self.num_processes, self.process_id)]
        require(
            self.cluster != "none" or all(given) or not any(given),
            "distributed.coordinator, distributed.num_processes and distributed.process_id "
            "go together",
        )
        require(
            self.coordinator is None or self.coordinator.rpartition(":")[2].isdigit(),
            f"distributed.coordinator must be HOST:PORT, not {self.coordinator}",
        )
        if self.process_id is not None and self.num_processes is not None:
            require(
                0 <= self.process_id < self.num_processes,
                f"distributed.process_id must lie between 0 and {self.num_processes - 1}",
            )


def join(config: DistributedConfig) -> None:
    """Connects the processes. Only `cluster=tpu` may ask a cloud metadata server."""
    if (config.cluster != "none" or config.coordinator) and not jax.distributed.is_initialized():
        local = (config.coordinator or "").startswith(("127.", "localhost:", "[::1]"))
        try:
            jax.distributed.initialize(
                config.coordinator,
                config.num_processes,
                config.process_id,
                cluster_detection_method={"none": "deactivate", "slurm": "slurm"}.get(
                    config.cluster
                ),
                coordinator_bind_address=config.coordinator if local else None,
                heartbeat_timeout_seconds=config.timeout,
            )
        except (KeyError, ValueError) as error:
            raise UserError(
                f"distributed.cluster={config.cluster} was not found: {error}"
            ) from error
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        "this slice has several hosts: set distributed.cluster=tpu on each",
    )


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Each process's value, which must be a little JSON. It waits for all of them."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode().ljust(_MESSAGE_BYTES)
    assert len(text) == _MESSAGE_BYTES
    rows = multihost_utils.process_allgather(np.frombuffer(text, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all processes at the end, and makes one's error an error on all of them."""
    try:
        yield
    except (UserError, RunError, OSError) as error:
        gather([isinstance(error, UserError), str(error)[:600]])
        raise
    for process, failure in enumerate(gather(None)):
        if failure:
            raise (UserError if failure[0] else RunError)(f"process {process}: {failure[1]}")


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], int]]:
    """Yields a function of the step: the number of the signal that asks to stop there, or 0.

    A SIGTERM to any process stops all at the same step, with no wait on other steps.
    """
    if jax.process_count() > 1:  # JAX's runtime already listens for SIGTERM.
        yield lambda step: signal.SIGTERM * multihost_utils.reached_preemption_sync_point(step)
        return
    received = [0]
    previous: dict[int, Any] = {}

    def note(number: int, frame: Any) -> None:
        received[0] = number
        signal.signal(signal.SIGINT, previous[signal.SIGINT])  # A second Ctrl-C does not wait.

    if threading.current_thread() is threading.main_thread():
        previous |= {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda step: received[0]
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
