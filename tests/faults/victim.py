"""`orthoattn`, as a process that a test can hold still at a chosen moment.

PAUSE_AT is a pattern for Python's audit events, such as "os.rename .*config.yaml". At its
PAUSE_COUNT-th match, the thread prints PAUSED and waits for stdin to close.
SETUP is code to run first.
"""

import itertools
import os
import re
import signal
import sys

PAUSED = "<paused>"


def pause():
    os.write(2, f"{PAUSED}\n".encode())
    os.read(0, 1)


def pause_at(pattern, count):
    matches = itertools.count(1)

    def hook(event, arguments):
        watched = event in ("open", "os.rename", "os.remove", "os.rmdir")
        if watched and re.match(pattern, f"{event} {arguments}") and next(matches) == count:
            pause()

    sys.addaudithook(hook)


if __name__ == "__main__":
    from orthoattn.cli import main

    sys.modules["torch"] = None  # Where it is installed, tensorboardX takes seconds to import it.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit "ignore".
    if "PAUSE_AT" in os.environ:
        pause_at(os.environ["PAUSE_AT"], int(os.environ["PAUSE_COUNT"]))
    exec(os.environ.get("SETUP", ""))
    main()
