"""The plain formula, with all T x T weights in memory: the oracle for the other backends."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from orthoattn.kernels.request import Request


def refusal(request: Request) -> str | None:
    return None


def weights(request: Request) -> Float[Array, "batch heads q_length kv_length"]:
    """The attention weights, in float32."""
    q, k = request.q, request.k
    k = jnp.repeat(k, q.shape[2] // k.shape[2], axis=2)
    logits = request.scale * jnp.einsum(
        "bqhd,bkhd->bhqk", q, k, precision="highest", preferred_element_type=jnp.float32
    )
    q_length, kv_length = logits.shape[-2:]
    distance = jnp.arange(kv_length - q_length, kv_length)[:, None] - jnp.arange(kv_length)
    if request.bias is not None:
        logits += request.bias.at(distance)
    visible = distance >= 0 if request.causal else jnp.ones_like(distance, bool)
    if request.q_segment_ids is not None and request.kv_segment_ids is not None:
        q_ids = request.q_segment_ids[:, None, :, None]
        visible &= (q_ids == request.kv_segment_ids[:, None, None, :]) & (q_ids != 0)
    lowest = jnp.finfo(logits.dtype).min
    return jax.nn.softmax(jnp.where(visible, logits, lowest)) * visible


def attend(request: Request) -> Float[Array, "batch q_length heads size"]:
    v = jnp.repeat(request.v, request.q.shape[2] // request.v.shape[2], axis=2)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights(request), v, precision="highest")
    return out.astype(request.q.dtype)
