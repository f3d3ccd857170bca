"""Picks a backend for a request, and runs it on each device's shard."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import logging
from collections.abc import Iterator
from typing import Any, cast, get_args

import jax
from jax.interpreters.ad import JVPTracer
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from orthoattn import sharding
from orthoattn.config import keys
from orthoattn.errors import UserError, require, suggestion
from orthoattn.kernels.request import Backend, Request

BACKENDS = tuple(name for name in get_args(keys.Backend) if name != "auto")
_INTERPRETABLE = ("pallas_tpu", "pallas_gpu")
_PLAIN_JAX = ("reference", "xla")

_log = logging.getLogger(__name__)
_choices: contextvars.ContextVar[set[str]] = contextvars.ContextVar("choices")


def attend(request: Request, backend: str) -> Float[Array, "batch q_length heads size"]:
    """The compiler cannot split a kernel, so each device is given whole rows and heads."""
    mesh, forward_mode = sharding.current_mesh(request.q), _in_forward_mode(request)
    if mesh.size <= 1 or mesh.manual_axes:
        request = _varying_alike(request)
        return _choose(backend, request, forward_mode).attend(request)

    def shard_shape(x: Array, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(NamedSharding(mesh, spec).shard_shape(x.shape), x.dtype)

    specs = _partition(request, mesh)
    chosen = _choose(backend, jax.tree.map(shard_shape, request, specs), forward_mode)
    return jax.shard_map(
        chosen.attend, mesh=mesh, in_specs=(specs,), out_specs=specs.q, check_vma=False
    )(request)


@contextlib.contextmanager
def record_backends() -> Iterator[set[str]]:
    """Collects the names of the backends used by the calls that run or are traced inside.

    >>> from orthoattn.kernels import attention
    >>> x = jax.numpy.ones((1, 5, 2, 8))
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


def _partition(request: Request, mesh: AbstractMesh) -> Any:
    """The request, with a `PartitionSpec` in place of each array."""
    batch, heads = sharding.rows_and_heads(mesh, len(request.q), request.k.shape[2])

    def spec(x: Array) -> PartitionSpec:
        """For segment ids, [batch, length], and for arrays like the logits."""
        by_head = x.ndim == 4 and x.shape[1] > 1
        return PartitionSpec(batch if len(x) > 1 else None, heads if by_head else None)

    qkv: Any = PartitionSpec(batch, None, heads, None)
    position_bias = jax.tree.map(
        lambda x: PartitionSpec(*[None] * (x.ndim - 1), heads), request.position_bias
    )
    return dataclasses.replace(
        jax.tree.map(spec, request), q=qkv, k=qkv, v=qkv, position_bias=position_bias
    )


def _varying(tree: object) -> frozenset[str]:
    """The axes of a caller's `shard_map` along which JAX knows that some array varies."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def _varying_alike(request: Request) -> Request:
    """A hand-written backward pass leaves it to JAX to sum the gradient of a shared array."""
    axes = _varying(request)

    def vary(x: Array) -> Array:
        return jax.lax.pcast(x, tuple(sorted(axes - _varying(x))), to="varying")

    return jax.tree.map(vary, request) if axes else request


def _in_forward_mode(request: Request) -> bool:
    """Whether `jax.jvp` is tracing this very call. One around an enclosing `jit` is not seen."""
    if not getattr(jax.config, "jax_use_direct_linearize", True):
        return False  # Reverse mode then has the same tracers.
    return any(isinstance(x, JVPTracer) for x in jax.tree.leaves(request))


def _choose(name: str, shard: Request, forward_mode: bool) -> Backend:
    def refusal(name: str) -> str | None:
        if forward_mode and name not in _PLAIN_JAX:
            return "it has no forward-mode derivative (jax.jvp, jax.jacfwd), which xla has"
        if _varying(shard) and name not in _PLAIN_JAX:
            return "inside jax.shard_map it needs check_vma=False"
        return _load(name).refusal(shard)

    if name == "auto":
        kind = shard.device_kind
        name = "pallas_tpu" if "TPU" in kind else "xla"
        if "NVIDIA" in kind:
            name = "cudnn" if refusal("pallas_gpu") else "pallas_gpu"
        if reason := refusal(name):
            warn_once(f"attention backend: xla, since {name} cannot serve this call: {reason}")
            name = "xla"
        else:
            _log.info("attention backend: %s", name)
    elif name not in BACKENDS:
        raise UserError(f"unknown backend {name}: {suggestion(name, ('auto', *BACKENDS))}")
    elif reason := refusal(name):
        raise UserError(f"the {name} attention backend cannot serve this call: {reason}")
    require(
        not shard.interpret or name in _INTERPRETABLE,
        f"interpret=True needs backend={' or '.join(_INTERPRETABLE)}, not {name}",
    )
    _choices.get(set()).add(name)
    return _load(name)


@functools.cache
def warn_once(message: str) -> None:
    """Reports a fallback, but not again for each layer and each trace."""
    _log.warning(message)


def _load(name: str) -> Backend:
    # On demand: Pallas is slow to import, and Mosaic GPU needs a newer JAX than the rest.
    return cast(Backend, importlib.import_module(f"orthoattn.kernels.{name}"))
