"""The parts of the Hopper backend that run on any JAX: its refusals and its tile schedule."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from orthoattn.kernels import T5Bias, cudnn, dispatch, pallas_gpu
from orthoattn.kernels.mask import Mask
from orthoattn.kernels.pallas_gpu import schedule
from orthoattn.kernels.request import Request


def make_request(shape=(1, 8, 2, 64), dtype=jnp.bfloat16, **fields):
    x = jax.ShapeDtypeStruct(shape, dtype)
    request = Request(x, x, x, Mask(causal=True), 1.0, "NVIDIA H100 80GB HBM3")
    return dataclasses.replace(request, **fields)


@pytest.mark.parametrize(
    ("version", "fields", "reason"),
    [
        ((0, 12, 1), {"position_bias": T5Bias(np.ones((32, 2)))}, "T5"),
        ((0, 12, 1), {"dtype": jnp.float32}, "not float32"),
        ((0, 12, 1), {"shape": (1, 8, 2, 256)}, "not 256"),
        ((0, 12, 1), {"shape": (1, 2**25, 2, 64)}, "lengths up to"),
        ((0, 12, 1), {"device_kind": "NVIDIA A100-SXM4-80GB"}, "not NVIDIA A100"),
        ((0, 12, 1), {"device_kind": "NVIDIA GB200"}, "not NVIDIA GB200"),
        ((0, 12, 1), {"device_kind": "cpu"}, "interpret=True"),
        ((0, 10, 2), {}, "jax 0.11.2"),
        ((0, 11, 2), {"interpret": True}, "jax 0.12.1"),
    ],
)
def test_refusal_names_what_the_kernel_cannot_do(monkeypatch, version, fields, reason):
    monkeypatch.setattr(jax, "__version_info__", version)
    assert reason in pallas_gpu.refusal(make_request(**fields))


@pytest.mark.parametrize("kind", ["NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB"])
def test_every_hopper_is_accepted(monkeypatch, kind):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert pallas_gpu.refusal(make_request(device_kind=kind)) is None


@pytest.mark.parametrize(
    ("version", "fields", "chosen"),
    [
        ((0, 11, 2), {}, "pallas_gpu"),
        ((0, 10, 2), {}, "cudnn"),
        ((0, 11, 2), {"dtype": jnp.float16}, "cudnn"),
        ((0, 11, 2), {"device_kind": "NVIDIA A100-SXM4-80GB"}, "cudnn"),
    ],
)
def test_auto_takes_it_where_it_can_and_else_cudnn_with_no_warning(
    monkeypatch, caplog, version, fields, chosen
):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(cudnn, "refusal", lambda request: None)
    for backend in (pallas_gpu, cudnn):
        monkeypatch.setattr(backend, "attend", lambda request, name=backend.__name__: name)
    dispatch.warn_once.cache_clear()
    request = make_request(**fields)
    assert dispatch.attend(request, "auto") == f"orthoattn.kernels.{chosen}"
    assert not caplog.records


@pytest.mark.parametrize(
    ("offset", "window"),
    [(None, None), (0, None), (1, None), (6, None), (-9, None), (0, 12), (1, 14), (6, 17)],
)
def test_spans_cover_every_visible_pair_and_mask_every_hidden_one(offset, window):
    rng = np.random.default_rng(0)
    lengths, tiles = (32, 48), (8, 4)
    names = np.array([0, 1, 2, -5, 2**31 - 1, -(2**31)], np.int32)
    # Runs of several widths, so that some tiles are pure and some mixed.
    ids = tuple(
        np.stack([np.repeat(rng.choice(names, n), w)[:n] for w in [1, 3, 8, 13, 48] * 40])
        for n in lengths
    )
    visible = (ids[0][:, :, None] == ids[1][:, None]) & (ids[0][:, :, None] != 0)
    if offset is not None:
        visible &= np.tri(*lengths, offset, dtype=bool)
    if window is not None:
        visible &= ~np.tri(*lengths, offset - window, dtype=bool)
    visible = visible.reshape(-1, 4, 8, 12, 4)

    spans = jax.jit(
        lambda ids: schedule.spans(*schedule.classify(lengths, tiles, ids, offset, window))
    )(ids)
    first, count, clear_start, clear_stop = np.moveaxis(spans, -1, 0)[..., None]
    tile = np.arange(12)
    visited = (tile >= first) & (tile < first + count)
    unmasked = (tile >= clear_start) & (tile < clear_stop)
    assert ((first >= 0) & (count >= 1) & (first + count <= 12)).all()
    assert visited[visible.any((2, 4))].all()
    assert unmasked.any()
    assert visible.all((2, 4))[unmasked].all()


def test_a_window_skips_the_tiles_behind_it():
    spans = schedule.spans(*schedule.classify((32, 32), (4, 4), None, 0, 9))[0]
    assert spans[6].tolist() == [4, 3, 5, 6]


def test_packed_causal_rows_skip_other_documents_and_mask_only_edges():
    ids = np.repeat([1, 2, 0], [12, 16, 4])[None]
    spans = schedule.spans(*schedule.classify((32, 32), (4, 4), (ids, ids), 0))[0]
    assert spans[2].tolist() == [0, 3, 0, 2]
    assert spans[6].tolist() == [3, 4, 3, 6]
    assert spans[7, 1] == 1
