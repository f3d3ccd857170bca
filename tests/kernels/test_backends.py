"""One suite for every backend: outputs and gradients against the reference."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from orthoattn import kernels
from orthoattn.kernels import ALiBi, T5Bias


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    dtype: str
    interpret: bool = False
    lacks: tuple[str, ...] = ()

    @property
    def tolerance(self):
        return 1e-4 if self.dtype == "float32" else 3e-2


def target(*arguments, marks=(), **options):
    made = Target(*arguments, **options)
    label = f"{made.backend}-{made.dtype}" + "-interpreted" * made.interpret
    return pytest.param(made, id=label, marks=marks)


def needs(platform):
    missing = f"jax.default_backend() != {platform!r}"
    return pytest.mark.device, pytest.mark.skipif(missing, reason=f"needs a {platform}")


NEW_JAX = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs jax 0.12")
TARGETS = [
    target("xla", "float32"),
    target("xla", "bfloat16", marks=pytest.mark.slow),
    target("pallas_tpu", "float32", interpret=True),
    target("pallas_tpu", "bfloat16", interpret=True, marks=pytest.mark.slow),
    target("pallas_gpu", "bfloat16", True, ("t5",), marks=(pytest.mark.hopper, NEW_JAX)),
    target("pallas_tpu", "float32", marks=needs("tpu")),
    target("pallas_tpu", "bfloat16", marks=needs("tpu")),
    target("pallas_gpu", "bfloat16", lacks=("t5",), marks=needs("gpu")),
    target("pallas_gpu_nondeterministic", "bfloat16", lacks=("t5",), marks=needs("gpu")),
    target("cudnn", "bfloat16", lacks=("t5", "alibi"), marks=needs("gpu")),
]


@dataclasses.dataclass(frozen=True)
class Case:
    length: int
    kv_length: int | None = None
    causal: bool = True
    segments: bool = False
    bias: str | None = None
    heads: int = 2
    kv_heads: int = 2
    size: int = 64
    scale: float | None = None
    window: int | None = None


CASES = {
    "length 1": Case(1),
    "length 127": Case(127),
    "length 129, packed": Case(129, segments=True),
    "length 192, full": Case(192, causal=False),
    "full, packed, alibi": Case(129, causal=False, segments=True, bias="alibi"),
    "grouped, alibi": Case(192, bias="alibi", heads=4, size=32),
    "t5": Case(192, bias="t5", segments=True),
    "cross, t5": Case(40, 150, causal=False, segments=True, bias="t5", kv_heads=1),
    "short queries": Case(3, 130),
    "short keys": Case(140, 9),
    "logits in the hundreds": Case(129, scale=12.0),
    "window": Case(300, window=70, kv_heads=1),
}


def draw(case, dtype):
    rng = np.random.default_rng(0)
    kv_length = case.kv_length or case.length
    q, d_out = rng.normal(size=(2, 2, case.length, case.heads, case.size))
    k, v = rng.normal(size=(2, 2, kv_length, case.kv_heads, case.size))
    options = {"causal": case.causal, "scale": case.scale, "window": case.window}
    if case.segments:
        # Row 0 is three documents and padding. Row 1 is scattered, and no key has its id 4.
        def ids(length, highest):
            packed = (1 + np.arange(length) * 4 // length) % 4
            return np.stack([packed, rng.integers(0, highest + 1, length)])

        options["segment_ids"] = ids(case.length, 4)
        if case.kv_length:
            options["kv_segment_ids"] = ids(kv_length, 3)
    table = jnp.asarray(rng.normal(size=(32, case.heads)), jnp.float32)
    bias = {"alibi": ALiBi.for_heads(case.heads), "t5": T5Bias(table, 128, not case.causal)}
    return [jnp.asarray(x, dtype) for x in (q, k, v, d_out)], bias.get(case.bias), options


def output_and_gradients(arrays, bias, **options):
    def run(q, k, v, d_out, bias):
        attend = functools.partial(kernels.attention, **options)
        out, pull = jax.vjp(lambda q, k, v, b: attend(q, k, v, position_bias=b), q, k, v, bias)
        return jax.tree.leaves((out, pull(d_out)))

    return jax.jit(run)(*arrays, bias)


def assert_matches_reference(target, case):
    arrays, bias, options = draw(case, target.dtype)
    exact = [x.astype(jnp.float32) for x in arrays]
    expected = output_and_gradients(exact, bias, backend="reference", **options)
    actual = output_and_gradients(
        arrays, bias, backend=target.backend, interpret=target.interpret, **options
    )
    assert actual[0].dtype == target.dtype
    names = ["out", "dq", "dk", "dv", "dbias"][: len(expected)]
    for name, got, want in zip(names, actual, expected, strict=True):
        bound = target.tolerance * max(np.abs(want).max(), 1)
        np.testing.assert_allclose(np.asarray(got, np.float32), want, atol=bound, err_msg=name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_output_and_gradients_match_the_reference(target, name):
    case = CASES[name]
    if case.bias in target.lacks:
        with pytest.raises(ValueError, match=f"{target.backend} attention backend cannot"):
            assert_matches_reference(target, case)
    else:
        assert_matches_reference(target, case)


@pytest.mark.parametrize("target", TARGETS)
def test_a_fully_masked_row_gives_zeros_and_no_gradient(target):
    arrays, _, _ = draw(Case(16), target.dtype)
    ids = np.array([[1] * 10 + [0] * 6, [0] * 16])
    results = output_and_gradients(
        arrays, None, segment_ids=ids, backend=target.backend, interpret=target.interpret
    )
    for result in np.asarray(results, np.float32):
        assert np.isfinite(result).all()
        assert not result[ids == 0].any()
        assert result[ids == 1].any()


@pytest.mark.device
@pytest.mark.skipif("jax.default_backend() != 'gpu'", reason="needs a gpu")
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("documents", [5, 200])
def test_cudnn_serves_rows_of_few_and_of_many_documents(documents, window):
    arrays, _, _ = draw(Case(1024), "bfloat16")
    ids = np.tile(np.arange(1024) * documents // 1024, (2, 1))
    options = {"causal": True, "segment_ids": ids, "window": window}
    actual = output_and_gradients(arrays, None, backend="cudnn", **options)
    expected = output_and_gradients(map(jnp.float32, arrays), None, backend="reference", **options)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.float32(got), want, atol=3e-2 * np.abs(want).max())


@pytest.mark.parametrize("remat", [False, True])
def test_xlas_gradient_holds_no_array_that_grows_with_the_square_of_the_length(remat):
    def layer(x, _):
        return kernels.attention(x, x, x, causal=True), None

    def loss(x):
        return jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, length=2)[0].sum()

    length, block = 2**14, 128
    text = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((1, length, 2, 8), "f4")).as_text()
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    assert max(math.prod(map(int, s.split("x")[:-1])) for s in shapes) == block * length


@pytest.mark.parametrize("causal", [True, False])
def test_xla_loops_over_the_blocks_of_a_long_sequence(causal):
    case = Case(1300, causal=causal, segments=True, bias="t5", size=8)
    assert_matches_reference(Target("xla", "float32"), case)
