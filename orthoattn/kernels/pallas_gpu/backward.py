"""The backward kernels: one for the queries' gradient, one for the keys' and values'.

With P the weights, dP = dO Vᵀ and delta = rowsum(O dO), the logits' gradient is
dS = P (dP - delta). Then dQ = scale dS K, dK = scale dSᵀ Q and dV = Pᵀ dO. Both kernels recompute
dS, so that each gradient has one writer: no atomics, and the same bits on every run.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from orthoattn.kernels.pallas_gpu import pipeline
from orthoattn.kernels.pallas_gpu.forward import load_for_queries, query_block
from orthoattn.kernels.pallas_gpu.pipeline import ROWS, WORKERS, Ref, Ring, plgpu
from orthoattn.kernels.pallas_gpu.schedule import BLOCK
from orthoattn.kernels.pallas_gpu.scores import Problem, Span, adjust, spread, vector

# Registers set the tiles, and shared memory the slots.
_KEY_TILE, _KEY_SLOTS = 128, 2
_QUERY_TILE, _QUERY_SLOTS = 64, 3


def backward(
    q: Float[Array, "batch q_length heads size"],
    k: Float[Array, "batch kv_length kv_heads size"],
    v: Float[Array, "batch kv_length kv_heads size"],
    problem: Problem,
    out: Float[Array, "batch q_length heads size"],
    lse: Float[Array, "batch heads q_length"],
    d_out: Float[Array, "batch q_length heads size"],
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v."""
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).mT
    queries = {"q": q, "d_out": d_out, "lse": lse, "delta": delta, "q_ids": problem.q_ids}
    keys = {"k": k, "kv_ids": problem.kv_ids}
    inputs = {**queries, **keys, "v": v, "slopes": problem.slopes}
    (dq,) = pipeline.launch(
        functools.partial(_query_kernel, problem),
        {**inputs, "spans": problem.spans(q, k, _KEY_TILE)},
        [q],
        [
            Ring.of(WORKERS, ROWS, queries),
            Ring.of(_KEY_SLOTS, _KEY_TILE, keys),
            Ring.of(_KEY_SLOTS, _KEY_TILE, {"v": v}),
        ],
        name="attention_dq",
        interpret=problem.interpret,
    )
    dk, dv = pipeline.launch(
        functools.partial(_key_kernel, problem),
        {**inputs, "spans": problem.spans(q, k, _QUERY_TILE, of_keys=True)},
        [k, v],
        [Ring.of(WORKERS, ROWS, {**keys, "v": v}), Ring.of(_QUERY_SLOTS, _QUERY_TILE, queries)],
        name="attention_dkv",
        interpret=problem.interpret,
    )
    return dq, dk, dv


def _recompute(
    problem: Problem,
    queries: dict[str, Ref],
    keys: dict[str, Ref],
    q_axis: int,
    adjusted: Callable[..., Array],
) -> tuple[Array, Array]:
    """One tile of P and of dS, with the queries along `q_axis`."""
    order = slice(None, None, -1 if q_axis else 1)
    pairs = (queries["q"], keys["k"])[order], (queries["d_out"], keys["v"])[order]
    shape = (ROWS, pairs[0][1].shape[0])

    def products(scores_ref: Ref, d_weights_ref: Ref) -> tuple[Array, Array]:
        for ref, (rows, columns) in zip((scores_ref, d_weights_ref), pairs, strict=True):
            plgpu.wgmma(ref, rows, columns.transpose((1, 0)))
        # Products finish in order, so the exponentials can overlap the second.
        scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
        ids = (queries.get("q_ids"), keys.get("kv_ids"))[order]
        scores = adjusted(problem, scores, q_axis=q_axis, ids=ids)
        lse = spread(vector(queries["lse"], q_axis), shape, q_axis)
        weights = jnp.exp2(scores * problem.gain - lse)
        d_weights = d_weights_ref[...]
        delta = spread(vector(queries["delta"], q_axis), shape, q_axis)
        return weights, weights * (d_weights - delta)

    weights, d_scores = pl.run_scoped(products, *[plgpu.ACC(shape, jnp.float32)] * 2)
    return weights.astype(keys["k"].dtype), d_scores.astype(keys["k"].dtype)


def _query_kernel(
    problem: Problem, inputs: dict[str, Ref], dq_ref: Ref, queries: Ring, keys: Ring, values: Ring
) -> None:
    def work(worker: Array) -> None:
        batch, head, first_query, span = query_block(inputs)
        first_query += worker * ROWS
        slope = inputs["slopes"][head] if "slopes" in inputs else None
        own = queries.wait(worker)

        def advance(step: Array, dq: Array) -> Array:
            tile = keys.wait(step) | values.wait(step)
            adjusted = functools.partial(
                adjust,
                distance=first_query - (span.first + step) * _KEY_TILE,
                slope=slope,
                needs_mask=span.needs_mask(span.first + step),
            )
            _, d_scores = _recompute(problem, own, tile, 0, adjusted)
            values.release(step)
            dq = pl.run_state(lambda ref: plgpu.wgmma(ref, d_scores, tile["k"]))(plgpu.ACC.init(dq))
            keys.release(step)
            return dq

        dq = lax.fori_loop(0, span.count, advance, pipeline.zeros(dq_ref.shape[-1]))
        pipeline.store((batch, head, first_query), (dq * problem.scale, own["q"], dq_ref))

    pipeline.specialise(lambda: load_for_queries(inputs, queries, keys, values), work)


def _key_kernel(
    problem: Problem, inputs: dict[str, Ref], dk_ref: Ref, dv_ref: Ref, keys: Ring, queries: Ring
) -> None:
    batch, kv_head, block = pipeline.grid_position()
    span = Span.read(inputs["spans"], batch, block)
    group = inputs["q"].shape[2] // inputs["k"].shape[2]

    def locate(step: Array) -> tuple[Array, Array]:
        """A step's head and tile. A group's heads are summed in the accumulators."""
        return kv_head * group + lax.rem(step, group), span.first + lax.div(step, group)

    def load() -> None:
        for worker in range(WORKERS):
            keys.fill(worker, inputs, (batch, kv_head, block * BLOCK + worker * ROWS))

        @pl.loop(0, span.count * group)
        def _(step: Array) -> None:
            head, index = locate(step)
            queries.fill(step, inputs, (batch, head, index * _QUERY_TILE))

    def work(worker: Array) -> None:
        first_key = block * BLOCK + worker * ROWS
        own = keys.wait(worker)

        def advance(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            head, index = locate(step)
            adjusted = functools.partial(
                adjust,
                distance=index * _QUERY_TILE - first_key,
                slope=inputs["slopes"][head] if "slopes" in inputs else None,
                needs_mask=span.needs_mask(index),
            )
            tile = queries.wait(step)
            # Transposed, so that both are left operands and stay in registers.
            weights, d_scores = _recompute(problem, tile, own, 1, adjusted)

            def products(refs: tuple[Ref, Ref]) -> None:
                plgpu.wgmma(refs[0], d_scores, tile["q"])
                plgpu.wgmma(refs[1], weights, tile["d_out"])

            dk, dv = pl.run_state(products)(tuple(map(plgpu.ACC.init, sums)))
            queries.release(step)
            return dk, dv

        zeros = pipeline.zeros(dk_ref.shape[-1])
        dk, dv = lax.fori_loop(0, span.count * group, advance, (zeros, zeros))
        pipeline.store(
            (batch, kv_head, first_key),
            (dk * problem.scale, own["k"], dk_ref),
            (dv, own["v"], dv_ref),
        )

    pipeline.specialise(load, work)
