"""What JAX is told about a cluster. Nothing here connects to anything."""

import jax
import pytest

from orthoattn.errors import UserError
from orthoattn.runs import hosts


@pytest.fixture
def join(monkeypatch):
    """Returns the arguments of `jax.distributed.initialize`, or None if it was not called."""

    def run(**settings):
        calls = [None]
        monkeypatch.setattr(jax.distributed, "initialize", lambda **given: calls.append(given))
        hosts.join(hosts.DistributedConfig(**settings))
        return calls[-1]

    return run


@pytest.fixture
def slurm(monkeypatch):
    def set_job(nodes="a", tasks=2):
        job = {"JOB_ID": 4097, "STEP_NODELIST": nodes, "NTASKS": tasks, "STEP_NUM_NODES": 2}
        for name, value in (job | {"PROCID": 1, "LOCALID": 1}).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_job


def test_no_cluster_is_sought_unless_asked_for(join, slurm):
    slurm()
    assert join() is None
    given = join(coordinator="a:1", num_processes=2, process_id=0)
    assert given["cluster_detection_method"] == "deactivate"


def test_cloud_tpu_is_left_to_jax(join):
    given = join(cluster="tpu", timeout=7)
    assert given == {"cluster_detection_method": None, "heartbeat_timeout_seconds": 7}


def test_a_cluster_that_is_not_there_is_the_users_mistake(monkeypatch):
    def fail(**given):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", fail)
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    with pytest.raises(UserError, match=r"distributed\.cluster=tpu was not found"):
        hosts.join(hosts.DistributedConfig(cluster="tpu"))
    with pytest.raises(UserError, match=r"needs SLURM_STEP_NODELIST.*launch with srun"):
        hosts.join(hosts.DistributedConfig(cluster="slurm"))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[07-09,12],b", "gpu07"), ("r[1,3]n[10-11]-ib", "r1n10-ib")],
)
def test_slurms_first_node_coordinates(join, slurm, nodes, first):
    slurm(nodes)
    given = join(cluster="slurm")
    assert given["coordinator_address"] == f"{first}:61441"
    assert (given["num_processes"], given["process_id"]) == (2, 1)
    assert join(cluster="slurm", coordinator="c:5")["coordinator_address"] == "c:5"


@pytest.mark.parametrize(("tasks", "devices"), [(2, None), (4, [1])])
def test_a_slurm_task_has_all_of_a_node_unless_it_shares_it(join, slurm, tasks, devices):
    slurm(tasks=tasks)
    assert join(cluster="slurm")["local_device_ids"] == devices
