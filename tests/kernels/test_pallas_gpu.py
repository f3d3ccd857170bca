"""The Hopper kernels over enough tiles to wrap their rings, interpreted and on a real GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from orthoattn import kernels
from orthoattn.kernels import ALiBi, dispatch

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
interpreted = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs jax 0.12.1")
on_gpu = pytest.mark.skipif("jax.default_backend() != 'gpu'", reason="needs a gpu")
KERNELS = {"pallas_gpu": 3, "pallas_gpu_nondeterministic": 2}  # How many each backend launches.


def draw(length, kv_length, heads=1, kv_heads=1, size=64, batch=1):
    rng = np.random.default_rng(0)
    q, d_out = rng.normal(size=(2, batch, length, heads, size))
    k, v = rng.normal(size=(2, batch, kv_length, kv_heads, size))
    return [jnp.asarray(x, jnp.bfloat16) for x in (q, k, v, d_out)]


def differentiated(**options):
    def run(q, k, v, d_out):
        out, pull = jax.vjp(functools.partial(kernels.attention, **options), q, k, v)
        return out, *pull(d_out)

    return jax.jit(run)


def assert_matches_reference(results, arrays, **options):
    expected = differentiated(backend="reference", **options)(*map(jnp.float32, arrays))
    for name, got, want in zip(["out", "dq", "dk", "dv"], results, expected, strict=True):
        # Row by row: one missed tile is small beside the largest value of the whole array.
        error = np.linalg.norm(np.float32(got) - want, axis=-1)
        norm = np.linalg.norm(want, axis=-1)
        assert (error <= 0.05 * (norm + norm.mean())).all(), name


CASES = {
    "causal, head size 128": ((512, 512, 1, 1, 128), {"causal": True}),
    "a window that skips tiles, leaves some unmasked and some keys unseen": (
        (384, 900),
        {"causal": True, "window": 300},
    ),
    "no mask at all": ((384, 640), {}),
    "documents, a block of padding, alibi and a shared key head": (
        (640, 640, 2),
        {
            "causal": True,
            "segment_ids": np.repeat([5, -3, 0], [70, 442, 128])[None],
            "position_bias": ALiBi(np.array([0.05, 0.002], np.float32)),
        },
    ),
    "a segment that resumes after hidden tiles, negative scale": (
        (130, 600),
        {
            "segment_ids": np.repeat([1, 2], [128, 2])[None],
            "kv_segment_ids": np.repeat([1, 2, 0, 1], [128, 128, 128, 216])[None],
            "scale": -0.1,
        },
    ),
}


def assert_interprets_correctly(backend, shape, options, detect_races=True):
    arrays = draw(*shape)
    checked = plgpu.InterpretGPUParams(detect_races=detect_races)
    with plgpu.force_gpu_interpret_mode(checked):
        results = differentiated(backend=backend, interpret=True, **options)(*arrays)
    assert_matches_reference(results, arrays, **options)


@pytest.mark.hopper
@interpreted
@pytest.mark.parametrize("name", CASES)
def test_long_pipelines_match_the_reference_with_no_race_detected(name):
    assert_interprets_correctly("pallas_gpu", *CASES[name])


@pytest.mark.hopper
@interpreted
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((320, 128, 1, 1, 128), {}),
        ((256, 128, 2), {}),
        ((256, 256, 2, 1, 128), {"causal": True, "segment_ids": np.arange(256)[None] // 90}),
    ],
    ids=["the workers split a tile", "the workers alternate", "two blocks add up"],
)
def test_the_fused_backward_pass_matches_the_reference(shape, options, monkeypatch):
    def copy_or_add(source, target, reduction_op=None, copy=plgpu.copy_smem_to_gmem):
        """The interpreter has no atomic addition, but it runs one thread block at a time."""
        if reduction_op is None:
            return copy(source, target)
        source[...] += target[...]
        plgpu.commit_smem()
        copy(source, target)
        plgpu.wait_smem_to_gmem(0)

    monkeypatch.setattr(plgpu, "copy_smem_to_gmem", copy_or_add)
    monkeypatch.setattr(dispatch, "_INTERPRETABLE", KERNELS)
    one_block = shape[1] == 128  # The additions of several would count as a race.
    assert_interprets_correctly("pallas_gpu_nondeterministic", shape, options, one_block)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("size", "everything", "window"), [(128, True, None), (128, True, 512), (64, False, None)]
)
@pytest.mark.parametrize("backend", KERNELS)
def test_the_kernels_lower_for_cuda_with_no_square_array(backend, size, everything, window):
    options = {
        "window": window,
        "causal": True,
        "segment_ids": np.ones((2, 4096), int),
        "position_bias": ALiBi.for_heads(4),
    }
    q, k = (jax.ShapeDtypeStruct((2, 4096, heads, size), jnp.bfloat16) for heads in (4, 2))
    run = differentiated(backend=backend, **(options if everything else {}))
    text = run.trace(q, k, k, q).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == KERNELS[backend]
    assert "4096x4096" not in text


@pytest.mark.device
@on_gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("extras", ["none", "causal", "packed", "packed, alibi", "window"])
@pytest.mark.parametrize("backend", KERNELS)
def test_a_busy_gpu_gives_the_same_correct_bits_every_time(backend, size, extras):
    """Any difference is a race, but for the rounding of the one sum whose order is not fixed."""
    arrays = draw(2048, 2048, 8, 4, size, batch=4)
    options = {"causal": extras != "none", "window": 500 if extras == "window" else None}
    if "packed" in extras:
        options["segment_ids"] = (np.random.default_rng(1).random((4, 2048)) < 0.002).cumsum(1)
    if "alibi" in extras:
        options["position_bias"] = ALiBi.for_heads(8)
    run = differentiated(backend=backend, **options)
    first = run(*arrays)
    assert_matches_reference(first, arrays, **options)
    for _ in range(100):
        out, dq, dk, dv = run(*arrays)
        assert all(map(jnp.array_equal, (out, dk, dv), (first[0], *first[2:])))
        rounding = 0 if backend == "pallas_gpu" else 2**-7
        assert jnp.allclose(dq, first[1], rtol=rounding, atol=rounding / 1000)


@pytest.mark.device
@on_gpu
@pytest.mark.parametrize("backend", KERNELS)
def test_a_gpu_gives_each_example_its_own_gradient_under_vmap(backend):
    arrays = draw(300, 300, 2, 2, batch=3)
    results = jax.vmap(differentiated(backend=backend, causal=True))(*arrays)
    assert_matches_reference(results, arrays, causal=True)
