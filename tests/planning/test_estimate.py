"""Planning without the TPU compiler, against what compilers have said."""

import functools
import json
import logging

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

import orthoattn
from orthoattn.cli import main
from orthoattn.runs.planning import compiler
from orthoattn.runs.planning.chips import CHIPS, GIB
from tests.support import ROOT

SMALL = (
    *("model.d_model=256", "model.num_layers=2", "model.num_heads=4", "data.vocab_size=260"),
    *("data.seq_len=32", "train.batch_size=16", "mesh.fsdp=4"),
)
DENSE = "model.qk=orthogonal", "model.recipe=plain"
COLUMNS = [("ora_1b", "v5e:16x16", 1), ("ora_7b", "v5p:4x4x8", 1), ("ora_7b", "v5p:4x4x8", 2)]


@functools.cache
def planned(*overrides, topology="v5e:2x2", slices=1):
    config = orthoattn.load_config("ora_125m", *SMALL, *overrides)
    return orthoattn.plan(config, topology, slices=slices, estimate=True)


def documented(label, column, learned):
    """A figure of the TPU compiler's, from the manual."""
    rows = (ROOT / "docs/planning.md").read_text("utf-8").splitlines()
    [row] = [row for row in rows if row.startswith(f"| {label} |")]
    cell = row.split("|")[2 + column].partition("(")[0]
    return float(cell.split("/")[learned]) if "/" in cell else None


@pytest.mark.parametrize(
    ("column", "learned"),
    [
        (0, 0),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [(0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]
        ),
    ],
)
def test_the_estimate_is_near_what_the_tpu_compiler_gave_for_the_presets(column, learned):
    preset, topology, slices = COLUMNS[column]
    settings = "model.qk_affine=true", "optimizer.kind=adamw", *["model.qk=learned"] * learned
    config = orthoattn.load_config(preset, *DENSE, *settings)
    report = orthoattn.plan(config, topology, slices=slices, estimate=True)
    assert (report["method"], report["fits"]) == ("estimated", True)
    for label, key, unit, error in [
        ("Peak memory, GiB", "peak", GIB, 0.05),
        ("Blocks' optimizer state, GiB", "block_optimizer", GIB, 0.01),
        ("Blocks' gradient traffic, GiB", "block_reduction", GIB, 0.05),
        ("All interconnect traffic, GiB", "interconnect", GIB, 0.08),
        ("Between slices, MiB", "between_slices", 2**20, 0.1),
    ]:
        if compiled := documented(label, column, learned):
            assert report[f"{key}_bytes_per_device"] / unit == pytest.approx(compiled, rel=error)
    seconds = documented("Roofline estimate, seconds a step", column, learned)
    assert report["roofline_estimate"]["compute_seconds"] == pytest.approx(seconds, rel=0.005)


def test_the_compiled_path_on_cpu_devices_gives_the_estimates_keys_and_traffic(monkeypatch):
    monkeypatch.setattr(compiler, "is_installed", lambda: True)
    monkeypatch.setattr(compiler, "devices", lambda topology, slices: jax.devices()[:4])
    settings = *DENSE, "model.dtype=float32", "model.backend=reference"
    compiled = orthoattn.plan(orthoattn.load_config("ora_125m", *SMALL, *settings), "v5e:2x2")
    estimated = planned(*settings)
    assert (compiled["method"], compiled["fits"]) == ("compiled", True)
    assert compiled.keys() - estimated.keys() == {"attention_backends"}
    for kind in ("all-gather", "all-to-all"):  # The weights, and Muon's updates.
        sent = [x["interconnect_bytes_by_collective"][kind] for x in (estimated, compiled)]
        assert sent[0] == pytest.approx(sent[1], rel=0.05)
    weights = compiled["weight_bytes_per_device"] + compiled["frozen_bytes_per_device"]
    assert weights < compiled["initializer_bytes_per_device"]


def test_without_libtpu_the_command_warns_and_labels_its_figures(monkeypatch, capsys):
    monkeypatch.setenv("ORTHOATTN_COMPILER_FLAGS", "0")
    monkeypatch.setattr(compiler, "is_installed", lambda: False)
    main(["compile", "ora_125m", *SMALL, "--topology", "v5e:2x2"])
    out, err = capsys.readouterr()
    assert "libtpu (the extra `tpu`) is not installed" in err
    assert "yes, by estimate" in out
    assert "estimates from shapes" in out


def test_only_a_nodes_share_of_the_gradient_crosses_between_nodes():
    report = planned("mesh.fsdp=8", "optimizer.kind=adamw", topology="h100:2x8")
    assert (report["devices"], report["mesh"]["data"]) == (16, 2)
    shard = (2 * report["parameters"] + 2 * 260 * 256) / 8  # The table's gradient is float32.
    assert report["between_slices_bytes_per_device"] == pytest.approx(shard, rel=0.02)
    assert planned("mesh.fsdp=8", topology="h100:8")["between_slices_bytes_per_device"] == 0


def test_muon_sends_its_updates_to_the_other_copies_of_each_shard():
    muon, adamw = (
        planned("mesh.fsdp=8", f"optimizer.kind={kind}", topology="h100:2x8")
        for kind in ("muon", "adamw")
    )
    key = "between_slices_bytes_per_device"
    assert muon[key] - adamw[key] == 4 * (2 * 10 * 256**2) / 8  # Two blocks' matrices, in float32.


def test_a_model_whose_activations_are_not_estimated_is_not_said_to_fit():
    report = orthoattn.plan("mnist", "a100:1")
    assert (report["fits"], report["advice"], report["roofline_estimate"]) == (None, [], None)


def test_the_advice_for_too_many_activations_makes_the_estimate_fit():
    large = "train.batch_size=262144", "model.remat=false"
    settings = [line.split()[0] for line in planned(*large)["advice"]]
    assert settings == ["model.remat=true", "train.accumulation=65536"]
    assert planned(*large, *settings)["fits"]


@pytest.mark.parametrize("name", [name for name, chip in CHIPS.items() if chip.torus_axes])
def test_a_tpus_memory_and_speed_are_those_that_jax_lists(name):
    version = pltpu.ChipVersion(name.removeprefix("tpu"))
    cores = version.num_physical_tensor_cores_per_chip // CHIPS[name].devices_per_chip
    core = pltpu.get_tpu_info_for_chip(version, cores)
    assert CHIPS[name].memory_bytes == pytest.approx(cores * core.hbm_capacity_bytes, rel=0.01)
    assert CHIPS[name].flops == pytest.approx(cores * core.bf16_ops_per_second, rel=0.01)


@pytest.fixture(autouse=True)
def logger_as_found(monkeypatch):
    """The command line changes it."""
    logger = logging.getLogger("orthoattn")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))


def test_weights_that_do_not_fit_get_advice_on_the_mesh(capsys, monkeypatch):
    monkeypatch.setenv("ORTHOATTN_COMPILER_FLAGS", "0")  # They would outlive the test.
    arguments = ["compile", "ora_7b", "model.num_layers=8", "mesh.fsdp=1", "--topology", "v5e:4x4"]
    main([*arguments, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert not report["fits"]
    assert report["peak_bytes_per_device"] >= 12 * report["parameters"]
    main(arguments)
    assert "mesh.fsdp=16 spreads" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("topology", "slices", "message"),
    [
        ("256", 1, "must look like v5e:16x16"),
        ("v5x:2x2", 1, "unknown chip, v5x"),
        ("v5e:3x7", 1, "refuses the topology"),
        ("v5e:2x2", 0, "slices must be positive"),
        ("v5e:16x16", 1, "must divide train.batch_size"),
        ("v5p:16x16", 1, "has 3 sides"),
        ("v5e:2x2", 2, "a multiple of the 2 slices"),
        ("h100:8", 2, "GPUs have no slices"),
        ("h100:32", 1, "write h100:4x8"),
    ],
)
def test_an_impossible_topology_is_refused(topology, slices, message):
    with pytest.raises(orthoattn.UserError, match=message):
        planned("mesh.fsdp=-1" if slices == 2 else "mesh.fsdp=4", topology=topology, slices=slices)
