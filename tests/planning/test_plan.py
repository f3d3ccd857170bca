"""The whole train step, kernel inside, through the real TPU compiler."""

import functools

import pytest

import orthoattn

pytest.importorskip("libtpu", reason="the TPU compiler comes with the `tpu` extra")

WIDTH, LAYERS, VOCAB = 512, 2, 1024
SMALL = (
    *(f"model.d_model={WIDTH}", f"model.num_layers={LAYERS}", f"data.vocab_size={VOCAB}"),
    *("model.num_heads=4", "data.seq_len=128", "train.batch_size=16", "mesh.fsdp=4"),
    *("model.qk=orthogonal", "model.recipe=tuned", "optimizer.kind=adamw"),
)


@functools.cache
def planned(*overrides, topology="v5e:2x2", slices=1):
    config = orthoattn.load_config("ora_125m", *SMALL, *overrides)
    return orthoattn.plan(config, topology, slices=slices)


def test_the_step_compiles_for_v5e_with_our_kernel_and_the_sizes_of_the_formulas():
    report = planned()
    trained = LAYERS * (10 * WIDTH**2 + 10 * WIDTH) + (VOCAB + 1) * WIDTH
    frozen = LAYERS * 1.75 * WIDTH**2  # One head in four has no Wq.
    assert (report["devices"], report["fits"], report["advice"]) == (4, True, [])
    assert report["attention_backends"] == ["pallas_tpu"]
    assert (report["parameters"], report["frozen_parameters"]) == (trained, frozen)
    assert report["frozen_bytes_per_device"] == frozen
    assert report["optimizer_bytes_per_device"] == pytest.approx(2 * trained, rel=0.01)
    assert report["peak_bytes_per_device"] > 3 * trained + report["frozen_bytes_per_device"]


@pytest.mark.parametrize(
    ("overrides", "squares"),
    [
        # Remat gathers a block twice. Under the tuned recipe the compiler fetches Wq and Wk again.
        pytest.param(("model.recipe=plain",), 2 * 12, marks=pytest.mark.slow),
        ((), 2 * 11.75 + 1.75),
    ],
)
def test_weights_are_gathered_in_bfloat16_and_nothing_is_resharded(overrides, squares):
    traffic = planned(*overrides)["interconnect_bytes_by_collective"]
    weights = LAYERS * squares * WIDTH**2 + VOCAB * WIDTH
    assert traffic["all-gather"] == pytest.approx(weights * 2 * 3 / 4, rel=0.01)
    assert set(traffic) <= {"all-gather", "all-reduce", "reduce-scatter"}


@pytest.mark.slow
def test_freezing_saves_a_sixth_of_the_blocks_optimizer_state_and_gradient_traffic():
    frozen = planned("model.recipe=plain")
    learned = planned("model.recipe=plain", "model.qk=learned")
    for key in ("block_optimizer_bytes_per_device", "block_reduction_bytes_per_device"):
        assert frozen[key] / learned[key] == pytest.approx(5 / 6, abs=0.02)


@pytest.mark.slow
def test_two_slices_exchange_about_one_shard_of_the_gradient():
    report = planned(topology="v5p:2x2x1", slices=2)
    assert (report["devices"], report["mesh"]["data"]) == (8, 2)
    assert 1 <= report["between_slices_bytes_per_device"] / (2 * report["parameters"] / 4) < 2


@pytest.mark.slow
def test_the_advice_for_too_many_activations_makes_the_run_fit():
    large = "train.batch_size=65536", "model.remat=false"
    report = planned(*large)
    assert not report["fits"]
    assert report["peak_bytes_per_device"] > report["memory_bytes_per_device"]
    settings = [line.split()[0] for line in report["advice"]]
    assert settings == ["model.remat=true", "train.accumulation=16384"]
    assert planned(*large, *settings)["fits"]


def test_the_compiler_refuses_a_slice_that_does_not_exist():
    with pytest.raises(orthoattn.UserError, match="TPU compiler refuses the topology"):
        planned(topology="v5e:3x7")
