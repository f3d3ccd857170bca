"""Keeps a second trainer out of a live work folder."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from orthoattn.data.files import is_remote
from orthoattn.errors import UserError

LEASE_SECONDS = 60.0
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[None]:
    with (_lease if is_remote(folder) else _os_lock)(folder / ".lock"):
        yield


@contextlib.contextmanager
def _os_lock(path: epath.Path) -> Iterator[None]:
    """The system lets go of it when the process dies, however it dies."""
    try:
        held = filelock.FileLock(os.fspath(path)).acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"{path.parent} is in use: another trainer holds its lock") from None
    with held:
        yield


@contextlib.contextmanager
def _lease(path: epath.Path) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps rewriting a file; one that stops is dead."""
    holder = {"host": socket.gethostname(), "id": uuid.uuid4().hex}

    def read() -> bytes | None:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None

    def renew() -> bytes:
        content = json.dumps({**holder, "time": time.time()}).encode()
        path.write_bytes(content)
        return content

    def expect_unchanged(content: bytes, seconds: float) -> None:
        # Watching for a change needs no agreement between two machines' clocks.
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 30)
            if read() not in (content, None):
                raise UserError(f"{path.parent} is in use: another trainer is renewing its lock")

    def keep_renewing() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            try:
                renew()
            except OSError as error:
                _log.warning("could not renew %s: %s", path, error)

    if found := read():
        _log.warning("%s exists; watching it for %.0f s to see if it is live", path, LEASE_SECONDS)
        expect_unchanged(found, LEASE_SECONDS)
    expect_unchanged(renew(), LEASE_SECONDS / 30)  # Of two that start at once, the later one wins.
    released = threading.Event()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        path.unlink(missing_ok=True)
