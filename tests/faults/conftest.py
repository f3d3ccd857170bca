"""One uninterrupted run on eight devices, which the other runs are held against."""

import itertools
import logging
import shutil

import pytest

import orthoattn
from orthoattn import cli
from tests.faults.processes import Process, free_port
from tests.support import TINY, write_text


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    text = write_text(tmp_path_factory.mktemp("text") / "text.txt")
    return ("quickstart", *TINY, f"data.path={text}", "model.backend=reference")


@pytest.fixture(scope="session")
def reference(settings, tmp_path_factory):
    """A work folder with checkpoints at steps 2, 4 and 6."""
    folder = tmp_path_factory.mktemp("reference") / "run"
    orthoattn.train(orthoattn.load_config(*settings, "mesh.fsdp=4"), folder)
    return folder


@pytest.fixture
def rewound(reference, tmp_path):
    """Makes a copy of the reference whose newest checkpoint is that of a step."""

    def copy(step):
        folder = shutil.copytree(reference, tmp_path / "run")
        for checkpoint in (folder / "checkpoints").iterdir():
            if int(checkpoint.name) > step:
                shutil.rmtree(checkpoint)
        return folder

    return copy


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process, and returns its stdout and stderr."""
    for name in ("handlers", "propagate"):  # The command line changes them.
        logger = logging.getLogger("orthoattn")
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr("orthoattn.cli.train._plot_losses", lambda run: "")  # It takes a second.

    def run(*arguments, status=0):
        capsys.readouterr()
        ended = 0
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            ended = stop.code
        output = capsys.readouterr()
        assert ended == status, output.err
        return output

    return run


@pytest.fixture
def spawn(tmp_path):
    """Runs the command line in a process of its own, which does not outlive the test."""
    started, numbers = [], itertools.count()

    def start(*arguments, **options):
        started.append(Process(tmp_path / f"process{next(numbers)}", arguments, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def spawn_hosts(spawn):
    """Runs one command as two hosts on loopback. `each` holds options for one host alone."""

    def start(*arguments, each=({}, {}), devices=2, **options):
        cluster = f"distributed.coordinator=127.0.0.1:{free_port()}", "distributed.num_processes=2"
        return [
            spawn(
                *arguments,
                *cluster,
                f"distributed.process_id={i}",
                devices=devices,
                **options,
                **own,
            )
            for i, own in enumerate(each)
        ]

    return start
