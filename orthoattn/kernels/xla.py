"""Blocked attention in plain XLA, for CPUs and for whatever the other backends refuse.

A block of queries meets all the keys it can see at once, so there is no running softmax, and
the backward pass recomputes the block's weights. Shapes must be static, so causal attention is cut
into a few bands of queries, each with its own prefix of the keys. On a CPU, heads go through in
groups small enough that a block's weights stay in the cache.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from orthoattn.kernels.bias import PositionBias
from orthoattn.kernels.cpu import unfused
from orthoattn.kernels.request import Request

_BLOCK = 128
_MAX_BANDS = 8  # More would skip a little more of the masked half, and compile for longer.
_CACHED_WEIGHTS = 2**18
_HIDDEN = -1e30  # Finite, so that a row that sees nothing makes no NaN.


class _Heads(NamedTuple):
    """A group of heads, from any rows of the batch."""

    q: Float[Array, "heads q_length size"]
    k: Float[Array, "heads kv_length size"]
    v: Float[Array, "heads kv_length size"]
    q_ids: Int[Array, "heads q_length"] | None
    kv_ids: Int[Array, "heads kv_length"] | None
    bias: PositionBias | None


@dataclasses.dataclass(frozen=True)
class _Plan:
    causal: bool
    scale: float
    offset: int  # The position of the first query among the keys.
    block: int

    def bands(self, heads: _Heads) -> Iterator[tuple[slice, _Heads]]:
        """Runs of query blocks, each with the heads cut down to the keys that it can see."""
        length = heads.q.shape[1]
        width = self.block * math.ceil(length / self.block / (_MAX_BANDS if self.causal else 1))
        for start in range(0, length, width):
            stop = min(start + width, length)
            seen = slice(max(stop + self.offset, 1) if self.causal else None)
            kv_ids = None if heads.kv_ids is None else heads.kv_ids[:, seen]
            band = heads._replace(k=heads.k[:, seen], v=heads.v[:, seen], kv_ids=kv_ids)
            yield slice(start, stop), band

    def distance(self, band: _Heads, start: Any) -> Int[Array, "block keys"]:
        return (start + self.offset + jnp.arange(self.block))[:, None] - jnp.arange(band.k.shape[1])

    def rows(self, x: Array, start: Any) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, self.block, axis=1)

    def logits(self, band: _Heads, start: Any) -> Float[Array, "heads block keys"]:
        logits = self.scale * _dot("hqd,hkd->hqk", self.rows(band.q, start), band.k)
        distance = self.distance(band, start)
        if band.bias is not None:
            logits += band.bias.at(distance)
        visible = distance >= 0 if self.causal else True
        if band.q_ids is not None and band.kv_ids is not None:
            visible &= self.rows(band.q_ids, start)[:, :, None] == band.kv_ids[:, None, :]
        return jnp.where(visible, logits, _HIDDEN)


def refusal(request: Request) -> str | None:
    return None


def attend(request: Request) -> Float[Array, "batch q_length heads size"]:
    batch, length, num_heads, size = request.q.shape
    kv_length = request.k.shape[1]
    block = math.ceil(length / math.ceil(length / _BLOCK))
    plan = _Plan(request.causal, request.scale, kv_length - length, block)
    total = batch * num_heads
    limit = max(_CACHED_WEIGHTS // (plan.block * kv_length), 1)
    if request.device_kind != "cpu":
        limit = total
    group = max(n for n in range(1, min(limit, total) + 1) if total % n == 0)

    def by_head(x: Array, padding: int = 0) -> Array:
        """[batch, length, heads or fewer, ...] to [groups, group, length, ...]."""
        x = jnp.repeat(x, num_heads // x.shape[2], axis=2).swapaxes(1, 2)
        x = jnp.pad(x, [(0, padding if axis == 2 else 0) for axis in range(x.ndim)])
        return x.reshape(-1, group, *x.shape[2:])

    def bias_by_head(x: Array) -> Array:
        return jnp.moveaxis(jnp.tile(x, batch).reshape(*x.shape[:-1], -1, group), -2, 0)

    padding = -length % plan.block
    q_ids, kv_ids = request.q_segment_ids, request.kv_segment_ids
    if q_ids is not None and kv_ids is not None:
        # Padding keys get an id that no query has, so one comparison makes the whole mask.
        kv_ids = by_head(jnp.where(kv_ids == 0, jnp.iinfo(jnp.int32).min, kv_ids)[..., None])
        q_ids = by_head(q_ids[..., None], padding)
    q, k, v = by_head(request.q, padding), by_head(request.k), by_head(request.v)
    groups = _Heads(q, k, v, q_ids, kv_ids, jax.tree.map(bias_by_head, request.bias))
    out = _attend_groups(plan, groups)
    return out.reshape(batch, num_heads, -1, size)[:, :, :length].swapaxes(1, 2)


def _dot(formula: str, x: Array, y: Array) -> Array:
    precision = "highest" if y.dtype == jnp.float32 else None
    return jnp.einsum(
        formula, x.astype(y.dtype), y, precision=precision, preferred_element_type=jnp.float32
    )


def _column_sums(x: Array, weights: Array) -> Float[Array, "heads size keys"]:
    """Transposes the small operand by hand: on a CPU, XLA's way is half as fast."""
    columns = jax.lax.optimization_barrier(x.swapaxes(1, 2))
    return _dot("hdq,hqk->hdk", columns, weights.astype(x.dtype))


def _over_blocks(plan: _Plan, rows: slice, step: Callable, carry: Any) -> tuple[Any, Any]:
    """Scans `step(carry, start)` over a band, and joins its outputs along the length."""
    if rows.stop - rows.start == plan.block:
        return step(carry, rows.start)
    carry, blocks = jax.lax.scan(step, carry, jnp.arange(rows.start, rows.stop, plan.block))
    return carry, jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), blocks)


def _forward(plan: _Plan, heads: _Heads) -> tuple[Array, Array]:
    """The output, and the logarithm of each row's softmax denominator."""

    def block(band: _Heads, _: None, start: Any) -> tuple[None, tuple[Array, Array]]:
        logits = plan.logits(band, start)
        peak = logits.max(-1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = weights.sum(-1, keepdims=True)
        blind = peak == _HIDDEN
        out = _dot("hqk,hkd->hqd", weights, band.v) * jnp.where(blind, 0, 1 / total)
        return None, (out.astype(band.v.dtype), jnp.where(blind, 0, peak + jnp.log(total)))

    bands = [
        _over_blocks(plan, rows, functools.partial(block, band), None)[1]
        for rows, band in plan.bands(heads)
    ]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *bands)


def _backward(plan: _Plan, heads: _Heads, out: Array, log_total: Array, d_out: Array) -> _Heads:
    """The gradients; those of the keys and values come transposed."""
    mean_d_weights = jnp.sum(out.astype(jnp.float32) * d_out, -1, keepdims=True)

    def block(band: _Heads, sums: Any, start: Any) -> tuple[Any, Array]:
        q, d_rows = plan.rows(band.q, start), plan.rows(d_out, start)
        weights = jnp.exp(plan.logits(band, start) - plan.rows(log_total, start))
        d_weights = _dot("hqd,hkd->hqk", d_rows, band.v)
        d_logits = weights * (d_weights - plan.rows(mean_d_weights, start))
        d_bias = None
        if band.bias is not None:
            distance = plan.distance(band, start)
            (d_bias,) = jax.vjp(lambda b: b.at(distance).astype(jnp.float32), band.bias)[1](
                d_logits
            )
        terms = _column_sums(q, d_logits), _column_sums(d_rows, weights), d_bias
        return jax.tree.map(jnp.add, sums, terms), _dot("hqk,hkd->hqd", d_logits, band.k)

    d_q, d_bias = [], jax.tree.map(jnp.zeros_like, heads.bias)
    d_k = d_v = jnp.zeros((len(heads.k), heads.k.shape[2], 0), jnp.float32)
    for rows, band in plan.bands(heads):
        new_keys = (0, 0), (0, 0), (0, band.k.shape[1] - d_k.shape[2])
        sums = jnp.pad(d_k, new_keys), jnp.pad(d_v, new_keys), d_bias
        (d_k, d_v, d_bias), d_rows = _over_blocks(plan, rows, functools.partial(block, band), sums)
        d_q.append(d_rows)
    d_qkv = plan.scale * jnp.concatenate(d_q, axis=1), plan.scale * d_k, d_v
    q, k, v = (x.astype(heads.q.dtype) for x in d_qkv)
    return _Heads(q, k, v, q_ids=None, kv_ids=None, bias=d_bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_groups(plan: _Plan, groups: _Heads) -> Array:
    return _attend_and_save(plan, groups)[0]


def _attend_and_save(plan: _Plan, groups: _Heads) -> tuple[Array, tuple[_Heads, Array, Array]]:
    out, log_total = jax.lax.map(functools.partial(_forward, plan), groups)
    return out, (groups, out, log_total)


@unfused
def _transposed(x: Array) -> Array:
    return x.mT


def _pull_back(plan: _Plan, saved: tuple[_Heads, Array, Array], d_out: Array) -> tuple[_Heads]:
    d = jax.lax.map(lambda group: _backward(plan, *group), (*saved, d_out))
    return (d._replace(k=_transposed(d.k), v=_transposed(d.v)),)


_attend_groups.defvjp(_attend_and_save, _pull_back)
