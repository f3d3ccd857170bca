"""The front door: checks a call, picks a backend and runs it on each device's share."""

import contextlib
import contextvars
import dataclasses
import importlib
import logging
from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, Float, Int

from orthoattn import sharding
from orthoattn.errors import UserError, require, suggestion
from orthoattn.kernels.bias import PositionBias
from orthoattn.kernels.request import Backend, Request

BACKENDS = ("reference", "xla", "pallas_tpu", "pallas_gpu", "cudnn")
_INTERPRETABLE = ("pallas_tpu", "pallas_gpu")

_log = logging.getLogger(__name__)
_choices: contextvars.ContextVar[set[str]] = contextvars.ContextVar("choices")


def attention(
    q: Float[Array, "batch q_length heads size"],
    k: Float[Array, "batch kv_length kv_heads size"],
    v: Float[Array, "batch kv_length kv_heads size"],
    *,
    causal: bool = False,
    segment_ids: Int[Array, "batch q_length"] | None = None,
    kv_segment_ids: Int[Array, "batch kv_length"] | None = None,
    position_bias: PositionBias | None = None,
    scale: float | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> Float[Array, "batch q_length heads size"]:
    """Computes `softmax(scale * q kᵀ + bias + mask) v`, in memory linear in the length.

    Args:
      q: The queries.
      k: The keys. Groups of query heads may share a key head, and the length may differ.
      v: The values, shaped as the keys.
      causal: Hide later keys. If the lengths differ, the last positions are aligned.
      segment_ids: A query sees only keys of its own segment. Segment 0 is padding and gives
        zeros, as does any query that sees no key.
      kv_segment_ids: The keys' segments; by default `segment_ids`.
      position_bias: An `ALiBi` or a `T5Bias`.
      scale: By default `1 / sqrt(size)`.
      backend: `auto`, `reference`, `xla`, `pallas_tpu`, `pallas_gpu` or `cudnn`. A named backend
        raises `ValueError` for what it cannot do. `auto` logs its choice; see `record_backends`.
      interpret: Run a Pallas kernel in its interpreter, on any device.

    >>> x = jnp.ones((1, 5, 2, 8))
    >>> attention(x, x, x, causal=True).shape
    (1, 5, 2, 8)
    """
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    _check_shapes(q, k, v, position_bias)
    request = Request(
        q,
        k,
        v,
        *_segments(q, k, segment_ids, kv_segment_ids),
        bias=position_bias,
        causal=causal,
        scale=float(q.shape[-1] ** -0.5 if scale is None else scale),
        interpret=interpret,
        device_kind=sharding.device_kind(q),
    )
    name = _choose(request) if backend == "auto" else _checked(backend, request)
    require(
        not interpret or name in _INTERPRETABLE,
        f"interpret=True needs backend={' or '.join(_INTERPRETABLE)}, not {name}",
    )
    _choices.get(set()).add(name)
    return _attend_on_shards(_load(name), request, sharding.current_mesh(q))


@contextlib.contextmanager
def record_backends() -> Iterator[set[str]]:
    """Collects the names of the backends used by the calls that run or are traced inside.

    >>> x = jnp.ones((1, 5, 2, 8))
    >>> with record_backends() as used:
    ...     _ = attention(x, x, x, backend="xla")
    >>> used
    {'xla'}
    """
    used: set[str] = set()
    token = _choices.set(used)
    try:
        yield used
    finally:
        _choices.reset(token)


def _check_shapes(q: Array, k: Array, v: Array, bias: PositionBias | None) -> None:
    shapes = f"q {q.shape}, k {k.shape}, v {v.shape}"
    require(q.ndim == k.ndim == 4, f"expected [batch, length, heads, size] arrays: {shapes}")
    require(q.size and k.size, f"q, k and v cannot be empty: {shapes}")
    require(k.shape == v.shape, f"k and v must have the same shape: {shapes}")
    require(
        (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3]),
        f"q and k must have the same batch and head size: {shapes}",
    )
    require(q.shape[2] % k.shape[2] == 0, f"k's heads must divide q's heads: {shapes}")
    require(
        q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating),
        f"q, k and v must share one floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}",
    )
    if bias is not None:
        require(isinstance(bias, PositionBias), "position_bias must be an ALiBi or a T5Bias")
        require(
            bias.num_heads == q.shape[2],
            f"position_bias has {bias.num_heads} heads, but q has {q.shape[2]}",
        )


def _segments(
    q: Array, k: Array, q_ids: Array | None, kv_ids: Array | None
) -> tuple[Array | None, Array | None]:
    if q_ids is None:
        require(kv_ids is None, "kv_segment_ids needs segment_ids for the queries too")
        return None, None
    kv_ids = q_ids if kv_ids is None else kv_ids
    for name, ids, x in (("segment_ids", q_ids, q), ("kv_segment_ids", kv_ids, k)):
        shape = jnp.shape(ids)
        require(shape == x.shape[:2], f"{name} must have shape {x.shape[:2]}, not {shape}")
    return jnp.asarray(q_ids, jnp.int32), jnp.asarray(kv_ids, jnp.int32)


def _load(name: str) -> Backend:
    # On demand: Pallas is slow to import, and Mosaic GPU needs a newer JAX than the rest.
    return cast(Backend, importlib.import_module(f"orthoattn.kernels.{name}"))


def _checked(name: str, request: Request) -> str:
    if name not in BACKENDS:
        raise UserError(f"unknown backend {name}: {suggestion(name, ('auto', *BACKENDS))}")
    reason = _load(name).refusal(request)
    require(reason is None, f"the {name} attention backend cannot serve this call: {reason}")
    return name


def _choose(request: Request) -> str:
    kind = request.device_kind
    name = "pallas_tpu" if "TPU" in kind else "cudnn" if "NVIDIA" in kind else "xla"
    if reason := _load(name).refusal(request):
        _log.info("attention backend: xla, since %s cannot serve this call: %s", name, reason)
        return "xla"
    _log.info("attention backend: %s", name)
    return name


def _attend_on_shards(backend: Backend, request: Request, mesh: AbstractMesh) -> Array:
    """The compiler cannot split a kernel, so each device is given whole rows and heads."""
    if mesh.size <= 1 or not mesh.auto_axes or mesh.manual_axes:
        return backend.attend(request)
    batch = sharding.mesh_axes(mesh, "batch", request.q.shape[0])
    heads = sharding.mesh_axes(mesh, "attention_heads", request.k.shape[2])
    qkv, ids = PartitionSpec(batch, None, heads, None), PartitionSpec(batch, None)
    specs = dataclasses.replace(
        jax.tree.map(lambda _: ids, request),
        **dict.fromkeys(("q", "k", "v"), qkv),  # type: ignore[arg-type]
        bias=jax.tree.map(lambda x: PartitionSpec(*[None] * (x.ndim - 1), heads), request.bias),
    )
    return jax.shard_map(
        backend.attend, mesh=mesh, in_specs=(specs,), out_specs=qkv, check_vma=False
    )(request)
