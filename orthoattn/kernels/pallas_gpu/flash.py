"""Pads a request to whole tiles and ties the kernels into one differentiable function."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from orthoattn.kernels.bias import ALiBi
from orthoattn.kernels.pallas_gpu.backward import backward
from orthoattn.kernels.pallas_gpu.forward import forward
from orthoattn.kernels.pallas_gpu.schedule import BLOCK
from orthoattn.kernels.pallas_gpu.scores import Problem
from orthoattn.kernels.remat import saveable
from orthoattn.kernels.request import Request

_SWIZZLE = 64  # The elements in a 128-byte row of shared memory.


@jax.jit(static_argnames="fused")  # So that a model's layers share one trace of the kernels.
def flash_attention(request: Request, fused: bool) -> Float[Array, "batch q_length heads size"]:
    q, k, v, scale = request.q, request.k, request.v, request.scale
    q_length, kv_length, size = q.shape[1], k.shape[1], q.shape[3]
    if scale <= 0:  # The kernels take maxima and mask before they scale.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    q_ids, kv_ids = request.mask.q_segment_ids, request.mask.kv_segment_ids
    if q_ids is None and kv_length % BLOCK and not request.mask.causal:
        # Segments hide the added keys. A causal mask does so by itself.
        q_ids, kv_ids = (jnp.ones(x.shape[:2], jnp.int32) for x in (q, k))
    bias = request.position_bias
    problem = Problem(
        q_ids=None if q_ids is None else _pad(q_ids, 1, BLOCK),
        kv_ids=None if kv_ids is None else _pad(kv_ids, 1, BLOCK),
        slopes=bias.slopes.astype(jnp.float32) / scale if isinstance(bias, ALiBi) else None,
        scale=scale,
        causal=request.mask.causal,
        window=request.mask.window,
        offset=kv_length - q_length,
        interpret=request.interpret,
        fused=fused,
    )
    q, k, v = (_pad(x, 1, BLOCK, 1, _SWIZZLE) for x in (q, k, v))
    return _attend(q, k, v, problem)[:, :q_length, :, :size]


def _pad(x: Array, *multiples: int) -> Array:
    return jnp.pad(x, [(0, -n % m) for n, m in zip(x.shape, multiples, strict=True)])


@jax.custom_vjp
def _attend(q: Array, k: Array, v: Array, problem: Problem) -> Array:
    return forward(q, k, v, problem)[0]


def _attend_forward(q: Array, k: Array, v: Array, problem: Problem) -> tuple[Array, tuple]:
    out, lse = saveable(forward(q, k, v, problem))
    return out, (q, k, v, problem, out, lse)


def _attend_backward(saved: tuple, d_out: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, problem, out, lse = saved
    return *backward(q, k, v, problem, out, lse, d_out), None


_attend.defvjp(_attend_forward, _attend_backward)
