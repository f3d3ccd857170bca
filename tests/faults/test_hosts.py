"""Two real processes on loopback, each with two devices."""

import json
import re
import shutil
import signal

import numpy as np
import pytest

import orthoattn
from orthoattn.errors import Interrupted
from orthoattn.runs.reporting import logs
from tests.faults.checks import assert_same_losses, launches, rows_logged, saved_steps
from tests.faults.processes import EACH_ROW, free_port, wait_until
from tests.support import losses

pytestmark = pytest.mark.slow

# Prints the rows that a host reads, and each file of the work folder's top that it writes.
SPY = """
from orthoattn.data.batches import TrainBatches
def spy(self, read=TrainBatches.__next__):
    batch = read(self)
    # In one write, or the thread that reports progress can cut into the line.
    os.write(2, f"\\nrows {batch['inputs'].tolist()}\\n".encode())
    return batch
TrainBatches.__next__ = spy
sys.addaudithook(
    lambda event, given: event == "open" and given[2] & (os.O_WRONLY | os.O_RDWR)
    and re.search("/run/(?!checkpoints)", str(given[0])) and print("writes", file=sys.stderr)
)
"""
# JAX's runtime has words of its own, for when it notices first.
LOST = "lost contact with another host|This most likely indicates that another task died"


def rows_read(process):
    return [json.loads(rows) for rows in re.findall(r"^rows (.*)", process.err, re.MULTILINE)]


def test_two_hosts_train_and_score_as_one_device_does(
    settings, spawn, spawn_hosts, command, tmp_path
):
    train = "train", *settings, "eval.every=3", "checkpoint.keep_best=true"
    folder, alone = tmp_path / "run", tmp_path / "alone"
    one = spawn(*train, "--workdir", alone, devices=1, setup=SPY).ends_with(0)
    more = "mesh.fsdp=4", "eval.sample_tokens=4"
    first, second = (
        host.ends_with(0) for host in spawn_hosts(*train, *more, "--workdir", folder, setup=SPY)
    )
    assert_same_losses(folder, alone, 1e-4)
    halves = zip(rows_read(first), rows_read(second), strict=True)
    assert [a + b for a, b in halves] == rows_read(one)
    assert np.shape(rows_read(first)) == (6 + 2 * 8, 4, 16)  # The steps, and two validations.
    assert "writes" in first.err
    assert "Sample:" in first.err
    assert (folder / "loss.png").exists()
    assert not re.search("writes|loss|Sample", second.err)
    assert first.out == second.out == ""

    expected = json.loads(command("eval", alone, "--json").out)
    first, second = (host.ends_with(0) for host in spawn_hosts("eval", folder, "--json"))
    assert second.out == ""
    assert json.loads(first.out)["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert json.loads(first.out)["tokens"] == expected["tokens"]
    validated = logs.read_metrics(folder)[-1]
    assert validated["valid_tokens"] == expected["tokens"]
    assert validated["valid_loss"] == pytest.approx(expected["loss"], abs=1e-4)

    shutil.rmtree(folder / "checkpoints" / "6")
    command(*train, "--workdir", folder)
    assert [(x["step"], x["processes"]) for x in launches(folder)] == [(0, 2), (4, 1)]
    assert_same_losses(folder, alone, 1e-4)


def test_slurm_tasks_continue_one_process_and_agree_on_damage(settings, reference, rewound, spawn):
    folder = rewound(4)
    job = {
        "SLURM_JOB_ID": str(free_port(range(61440, 65536))),  # The job's number gives the port.
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
    }
    damaged_here = """
import orbax.checkpoint as ocp
def restore(self, path, args, read=ocp.PyTreeCheckpointHandler.restore):
    if path.name == "4":
        raise ValueError("DATA_LOSS")
    return read(self, path, args=args)
ocp.PyTreeCheckpointHandler.restore = restore
"""
    train = "train", *settings, "distributed.cluster=slurm", "mesh.tensor=2", "--workdir", folder
    tasks = [
        spawn(*train, devices=2, env=job | {"SLURM_PROCID": str(i)}, setup=setup)
        for i, setup in enumerate(["", damaged_here])
    ]
    first, _ = (task.ends_with(0) for task in tasks)
    assert re.search("skipping the damaged checkpoint .*4: process 1: DATA_LOSS", first.err)
    assert [(x["step"], x["processes"]) for x in launches(folder)] == [(0, 1), (2, 2)]
    assert_same_losses(folder, reference, 1e-4)


def test_a_signal_to_any_host_saves_and_stops_them_all(
    settings, spawn_hosts, tmp_path, monkeypatch
):
    folder = tmp_path / "run"
    endless = *settings, "train.steps=1000000", "checkpoint.every=1000000"
    train = "train", *endless, "--workdir", folder

    def assert_stopped(hosts, *statuses):
        for host, status in zip(hosts, statuses, strict=True):
            host.ends_with(status)
            assert f"saved step {rows_logged(folder)} and stopped" in host.err
        assert str(rows_logged(folder)) in saved_steps(folder)

    # To all, as Slurm sends it, and before the first step.
    hosts = spawn_hosts(*train, each=({"pause_at": r"os.rename .*config\.yaml"}, {}))
    hosts[0].paused()
    for host in hosts:
        host.terminate()
    hosts[0].release()
    assert_stopped(hosts, 143, 143)

    # Ctrl-C at one host, which passes it on as a SIGTERM to itself alone.
    done = rows_logged(folder)
    hosts = spawn_hosts(*train)
    wait_until(lambda: rows_logged(folder) > done, *hosts)
    hosts[1].send_signal(signal.SIGINT)
    assert_stopped(hosts, 143, 130)

    def write(self, row, write=logs.MetricsLog.write):
        write(self, row)
        if row["step"] == len(losses(folder)) - 1:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(logs.MetricsLog, "write", write)
    with pytest.raises(Interrupted):
        orthoattn.train(orthoattn.load_config(*endless), tmp_path / "alone")
    assert_same_losses(folder, tmp_path / "alone", 1e-4)


def test_when_a_host_dies_the_other_exits_and_a_restart_resumes(
    settings, reference, spawn_hosts, tmp_path
):
    folder = tmp_path / "run"
    train = "train", *settings, "distributed.timeout=40", "--workdir", folder
    for killed, step in [(0, 2), (1, 4)]:
        # The first host stands at the row of the step after a save.
        hosts = spawn_hosts(*train, each=({"pause_at": EACH_ROW, "count": 4}, {}))
        hosts[0].paused()
        wait_until(lambda step=step: str(step) in saved_steps(folder), *hosts)
        hosts[killed].kill_now()
        hosts[0].release()
        survivor = hosts[1 - killed].ends_with(1, -signal.SIGABRT)  # JAX's runtime may be first.
        assert re.search(LOST, survivor.err)
    for host in spawn_hosts(*train):
        host.ends_with(0)
    assert [launch["step"] for launch in launches(folder)] == [0, 2, 4]
    assert_same_losses(folder, reference, 1e-4)


def test_hosts_with_a_disk_each_are_refused_at_once(settings, spawn_hosts, tmp_path):
    disks = [tmp_path / "first", tmp_path / "second"]
    setup = "from orthoattn.runs import hosts; hosts._SHARING_SECONDS = 1; os.chdir({!r})"
    each = [{"setup": setup.format(str(disk))} for disk in disks if not disk.mkdir()]
    for host in spawn_hosts("train", *settings, "--workdir", "run", each=each):
        assert re.search("do not share .*run: process 1 cannot see", host.ends_with(2).err)
    assert {path.name for path in tmp_path.glob("*/run/*")} <= {".lock"}
