"""The backward pass: one kernel recomputes the weights once and gives every gradient.

It walks the blocks in the forward pass's order. dQ is summed along a row, while dK and dV stay in
vector memory for a whole span of keys and a whole group of heads.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from orthoattn.kernels.pallas_tpu.grid import Grid, Step
from orthoattn.kernels.pallas_tpu.logits import LOG2_E, Block, Modifiers, Ref, dot
from orthoattn.kernels.pallas_tpu.plan import Plan, Tile


def backward(
    plan: Plan,
    q: Float[Array, "batch heads q_length size"],
    k: Float[Array, "batch kv_heads kv_length size"],
    v: Float[Array, "batch kv_heads kv_length size"],
    modifiers: Modifiers,
    out: Float[Array, "batch heads q_length size"],
    log_total: Float[Array, "batch heads 1 q_length"],
    d_out: Float[Array, "batch heads q_length size"],
) -> tuple[Array, Array, Array, Modifiers]:
    """The gradients of q, k, v and the modifiers, of which only a T5 band has one."""
    span = max(plan.sizes.span // plan.block_kv, 1)
    dq_dtype = q.dtype if plan.kv_blocks <= span else jnp.float32
    sums, dks, dvs = None, [], []
    for first in range(0, plan.kv_blocks, span):
        blocks = min(span, plan.kv_blocks - first)
        keys = slice(first * plan.block_kv, (first + blocks) * plan.block_kv)
        kv_ids = None if modifiers.kv_ids is None else modifiers.kv_ids[:, :, keys]
        if sums is not None:
            # Or XLA may keep every span's dQ until the end, which is not linear in the length.
            sums, log_total = jax.lax.optimization_barrier((sums, log_total))
        dq, dk, dv, d_band = _backward_span(
            dataclasses.replace(plan, kv_blocks=blocks, offset=plan.offset - keys.start),
            (q, k[:, :, keys], v[:, :, keys], out, log_total, d_out),
            modifiers._replace(kv_ids=kv_ids),
            dq_dtype,
        )
        sums = (dq, d_band) if sums is None else jax.tree.map(jnp.add, sums, (dq, d_band))
        dks.append(dk)
        dvs.append(dv)
    assert sums is not None
    dq, d_band = sums
    dk, dv = jnp.concatenate(dks, axis=2), jnp.concatenate(dvs, axis=2)
    return dq.astype(q.dtype), dk, dv, Modifiers(None, None, None, d_band)


def _backward_span(
    plan: Plan, inputs: Sequence[Array], modifiers: Modifiers, dq_dtype: DTypeLike
) -> tuple[Array, Array, Array, Array | None]:
    q, k, *_ = inputs
    batch, kv_heads, _, size = k.shape
    grid = Grid(plan, q, k)
    specs = (grid.queries, grid.keys, grid.keys, grid.queries, grid.query_row, grid.queries)
    span = (plan.kv_blocks, plan.block_kv, size)
    dk_or_dv = (
        jax.ShapeDtypeStruct((batch, kv_heads, *span), k.dtype),
        grid.spec((None, None, *span), "batch kv_head 0 0 0"),
    )
    outputs = [(jax.ShapeDtypeStruct(q.shape, dq_dtype), grid.queries), dk_or_dv, dk_or_dv]
    if (band := modifiers.band) is not None:
        spec = grid.spec((None, None, *band.shape[1:]), "batch head 0 0 0")
        outputs.append((jax.ShapeDtypeStruct((batch, *band.shape), jnp.float32), spec))
    dq, dk, dv, *d_band = grid.call(
        _kernel,
        modifiers,
        inputs=list(zip(inputs, specs, strict=True)),
        outputs=outputs,
        scratch=[(1, plan.block_q), (size, plan.block_q), span, span],
        name="orthoattn_backward",
        tiling=plan.sizes.backward,
        products=5,
    )
    dk, dv = dk.reshape(k.shape), dv.reshape(k.shape)
    return dq, dk, dv, d_band[0].sum(axis=0) / LOG2_E if d_band else None


def _kernel(
    step: Step, inputs: Sequence[Ref], outputs: Sequence[Ref], scratch: Sequence[Ref]
) -> None:
    q_ref, k_ref, v_ref, out_ref, log_total_ref, d_out_ref = inputs
    dq_ref, dk_ref, dv_ref, *d_band_refs = outputs
    mean_ref, dq_sum_ref, dk_sum_ref, dv_sum_ref = scratch
    plan = step.plan

    @pl.when(step.starts_group)
    def start_group() -> None:
        @pl.loop(0, plan.kv_blocks)
        def clear(block: Array) -> None:
            dk_sum_ref[block] = dv_sum_ref[block] = jnp.zeros(k_ref.shape, jnp.float32)

    if d_band_refs:

        @pl.when(step.starts_head)
        def start_head() -> None:
            d_band_refs[0][...] = jnp.zeros(d_band_refs[0].shape, jnp.float32)

    @pl.when(step.starts_row)
    def start_row() -> None:
        # The weighted mean of the weights' gradients, which the softmax's Jacobian subtracts.
        products = out_ref[...].astype(jnp.float32) * d_out_ref[...].astype(jnp.float32)
        mean_ref[...] = products.T.sum(axis=0, keepdims=True)
        dq_sum_ref[...] = jnp.zeros(dq_sum_ref.shape, jnp.float32)

    @step.if_visible
    def accumulate(block: Block) -> None:
        def start(tile: Tile) -> tuple[Array, Array]:
            logits = block.logits(tile, k_ref[tile.keys], q_ref[tile.queries])
            return logits, dot(v_ref[tile.keys], d_out_ref[tile.queries], transpose_b=True)

        k_t = k_ref[...].T
        for tile, (logits, d_weights) in block.tiles(plan.sizes.backward, start):
            keys, queries = tile
            q, d_out = q_ref[queries], d_out_ref[queries]
            weights = jnp.exp2(logits - log_total_ref[:, queries])
            d_logits = weights * (d_weights - mean_ref[:, queries])
            if d_band_refs:
                block.add_band_gradient(d_band_refs[0], tile, d_logits)
            d_logits = d_logits.astype(q.dtype)
            dv_sum_ref[step.kv_block, keys] += dot(weights.astype(q.dtype), d_out)
            dk_sum_ref[step.kv_block, keys] += dot(d_logits, q)
            dq_sum_ref[:, queries] += dot(k_t[:, keys], d_logits)

    @pl.when(step.ends_row)
    def end_row() -> None:
        dq_ref[...] = (dq_sum_ref[...] * plan.scale).astype(dq_ref.dtype).T

    @pl.when(step.ends_group)
    def end_group() -> None:
        @pl.loop(0, plan.kv_blocks)
        def write(block: Array) -> None:
            dk_ref[block] = (dk_sum_ref[block] * plan.scale).astype(dk_ref.dtype)
            dv_ref[block] = dv_sum_ref[block].astype(dv_ref.dtype)
