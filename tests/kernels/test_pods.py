"""The kernels and the pod presets' train steps, lowered for accelerators that are not there.

Lowering checks block shapes and operations. It needs no TPU compiler, so these never skip.
"""

import functools
import itertools
import re

import jax
import jax.extend.core
import jax.numpy as jnp
import pytest
from jax.sharding import use_abstract_mesh

from orthoattn import kernels
from orthoattn.config.loading import load_config
from orthoattn.config.variants import TASKS
from orthoattn.training.layout import Layout
from orthoattn.training.trainer import Trainer
from tests.kernels.devices import A100, H100, abstract_mesh

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class AbstractLayout(Layout):
    def in_force(self):
        return use_abstract_mesh(self.mesh)


def trace_train_step(preset, kind, devices):
    """The backends that the step uses, and its trace."""
    config = load_config(preset)
    task = config.make_task(TASKS[config.task].schema_of(config, None))
    mesh = abstract_mesh(kind, config.mesh.sizes(devices))
    layout = AbstractLayout(task.model, task.loss, task.batch_shapes(config.train.batch_size), mesh)
    with kernels.record_backends() as used:
        traced = Trainer(layout, config).trace()
    return used, traced


@pytest.mark.parametrize(
    ("preset", "kind", "devices"),
    [
        ("ora_125m", "TPU v6 lite", 8),
        slow("ora_1b", "TPU v5 lite", 256),
        slow("ora_7b", "TPU v5", 64),
    ],
)
def test_a_pod_presets_step_lowers_for_a_tpu_with_both_kernels(preset, kind, devices):
    used, traced = trace_train_step(preset, kind, devices)
    assert used == {"pallas_tpu"}
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert 'kernel_name = "orthoattn_forward"' in text
    assert 'kernel_name = "orthoattn_backward"' in text
    assert f"mhlo.num_partitions = {devices} " in text


@pytest.mark.hopper
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
def test_a_pod_presets_step_lowers_for_hopper_with_our_kernel():
    used, traced = trace_train_step("ora_125m", H100, 8)
    assert used == {"pallas_gpu"}
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in text
    assert "mhlo.num_partitions = 8 " in text


def cudnn_calls(jaxpr):
    """Each call's pass and mask. The printed trace would show a shared part only once."""
    for equation in jaxpr.eqns:
        if found := re.search(r"attention_(fwd|bwd)_wrapper", equation.primitive.name):
            yield found[1], equation.params["mask_type"].name
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from cudnn_calls(inner)


@pytest.mark.parametrize(("kind", "capability"), [(A100, 8), (H100, 9)], ids=["A100", "H100"])
@pytest.mark.parametrize(
    ("preset", "devices"), [slow("ora_125m", 8), slow("ora_1b", 64), ("ora_7b", 64)]
)
def test_a_pod_preset_gets_cudnn_alone_where_our_kernel_cannot_run(
    attach_gpu, caplog, preset, devices, kind, capability
):
    attach_gpu(capability)
    used, traced = trace_train_step(preset, kind, devices)
    assert used == {"cudnn"}
    assert not caplog.records  # No fallback, not even one that stands by.
    # JAX lowers cuDNN's calls only on real devices, so the trace must do.
    calls = list(cudnn_calls(traced.jaxpr.jaxpr))
    dense, packed = "CAUSAL", "PADDING_CAUSAL"
    forms = [dense, packed] if kind == H100 else [dense]
    passes = ["fwd", "fwd", "bwd"] * 2  # With remat, in the first layer and in the others' scan.
    assert sorted(calls) == sorted(itertools.product(passes, forms))


@pytest.mark.parametrize(
    ("kind", "q_length", "kv_length", "size", "dtype", "bias", "options"),
    [
        ("TPU v5 lite", 200, 200, 64, "bfloat16", "t5", {"causal": True}),
        ("TPU v5", 129, 300, 32, "float32", "alibi", {}),
        ("TPU v4", 1100, 1100, 128, "bfloat16", None, {"causal": True, "window": 200}),
        slow("TPU v6 lite", 1, 1100, 256, "bfloat16", None, {"causal": True}),
        slow("TPU v6 lite", 8192, 8192, 128, "bfloat16", "alibi", {"causal": True, "window": 4096}),
    ],
    ids=str,
)
def test_both_kernels_lower_for_a_tpu(kind, q_length, kv_length, size, dtype, bias, options):
    def loss(q, k, table, q_ids, kv_ids):
        biases = {None: None, "alibi": kernels.ALiBi(table[0]), "t5": kernels.T5Bias(table)}
        ids = {"segment_ids": q_ids, "kv_segment_ids": kv_ids}
        return kernels.attention(q, k, k, position_bias=biases[bias], **ids, **options).sum()

    array = jax.ShapeDtypeStruct
    q, k = array((2, q_length, 4, size), dtype), array((2, kv_length, 2, size), dtype)
    ids = (array(x.shape[:2], jnp.int32) for x in (q, k))
    with use_abstract_mesh(abstract_mesh(kind, {"data": 1})):
        traced = jax.jit(jax.grad(loss, (0, 1, 2))).trace(q, k, array((32, 4), jnp.float32), *ids)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("custom_call @tpu_custom_call") == 2
