"""The backward kernels: one for the queries' gradient, one for the keys' and values'.

With P the weights, dP = dO Vᵀ and delta = rowsum(O dO), the logits' gradient is
dS = P (dP - delta). Then dQ = scale dS K, dK = scale dSᵀ Q and dV = Pᵀ dO. Both kernels recompute
dS, so that each gradient has one writer: no atomics, and the same bits on every run. A fused
problem runs the second kernel alone, which then adds up dQ as `fused.py` describes.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from orthoattn.kernels.pallas_gpu import pipeline
from orthoattn.kernels.pallas_gpu.forward import load_for_queries, query_block
from orthoattn.kernels.pallas_gpu.fused import Exchange
from orthoattn.kernels.pallas_gpu.pipeline import ROWS, WORKERS, Place, Ref, Ring, plgpu
from orthoattn.kernels.pallas_gpu.schedule import BLOCK
from orthoattn.kernels.pallas_gpu.scores import Problem, Span, Tile

_STREAMED_ROWS = 256  # In all of a ring's slots. With the block's own, they take 192 KiB.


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
    q_labels, kv_labels = problem.labels(q, k)
    queries = {"q": q, "d_out": d_out, "lse": lse, "delta": delta, **q_labels}
    keys = {"k": k, **kv_labels}
    inputs = {**queries, **keys, "v": v, "slopes": problem.slopes}
    # Tiles are as large as registers allow beside the accumulators.
    key_tile, query_tile = 128 if problem.slopes is None else 64, 64

    def launch_keys(slots: int, *scratch: Exchange, **sums: Ref) -> list[Array]:
        return pipeline.launch(
            functools.partial(_key_kernel, problem),
            {**inputs, **sums, "spans": problem.spans(q, k, query_tile, of_keys=True)},
            [k, v],
            [
                Ring.of(WORKERS, ROWS, {**keys, "v": v}),
                Ring.of(slots, query_tile, queries),
                *scratch,
            ],
            name="attention_dkv",
            interpret=problem.interpret,
        )

    if problem.fused:
        dq_ref = jax.new_ref(jnp.zeros(q.shape, jnp.float32))
        # Heads of 128 get two slots, which leaves shared memory for the exchange.
        dk, dv = launch_keys(_STREAMED_ROWS // q.shape[-1], Exchange.of(q.dtype), dq=dq_ref)
        return (jax.freeze(dq_ref) * problem.scale).astype(q.dtype), dk, dv
    (dq,) = pipeline.launch(
        functools.partial(_query_kernel, problem),
        {**inputs, "spans": problem.spans(q, k, key_tile)},
        [q],
        [
            Ring.of(WORKERS, ROWS, queries),
            Ring.of(_STREAMED_ROWS // key_tile, key_tile, keys),
            Ring.of(_STREAMED_ROWS // key_tile, key_tile, {"v": v}),
        ],
        name="attention_dq",
        interpret=problem.interpret,
    )
    dk, dv = launch_keys(_STREAMED_ROWS // query_tile)
    return dq, dk, dv


def _recompute(tile: Tile) -> tuple[Array, Array]:
    """The tile's P and dS."""
    pairs = [(tile.queries["q"], tile.keys["k"]), (tile.queries["d_out"], tile.keys["v"])]
    if tile.q_axis == 1:
        pairs = [(key, query) for query, key in pairs]
    shape, dtype = (ROWS, pairs[0][1].shape[0]), tile.keys["k"].dtype

    def products(scores_ref: Ref, d_weights_ref: Ref) -> tuple[Array, Array]:
        for ref, (rows, columns) in zip((scores_ref, d_weights_ref), pairs, strict=True):
            plgpu.wgmma(ref, rows, columns.transpose((1, 0)))
        # Products finish in order, so the exponentials can overlap the second. Masking last
        # keeps them there: the compiler does not move the next wait up across a branch.
        scores = tile.add_bias(plgpu.wgmma_accumulator_load(scores_ref, wait_n=1))
        weights = tile.mask(jnp.exp2(scores * tile.problem.gain - tile.by_query("lse", shape)), 0.0)
        d_scores = weights * (d_weights_ref[...] - tile.by_query("delta", shape))
        return weights.astype(dtype), d_scores.astype(dtype)

    return pl.run_scoped(products, *[plgpu.ACC(shape, jnp.float32)] * 2)


def _afresh(ring: Ring, worker: Array, index: Array) -> dict[str, Ref]:
    """The worker's own slot, addressed through a tile index, which is never negative.

    The compiler cannot know that. So it derives the slot's wgmma descriptors at each step, where
    it would otherwise hold all sixteen in registers across the loop, and spill.
    """
    return ring.view(worker + jnp.minimum(index, 0))


def _query_kernel(
    problem: Problem,
    place: Place,
    inputs: dict[str, Ref],
    dq_ref: Ref,
    queries: Ring,
    keys: Ring,
    values: Ring,
) -> None:
    def work(worker: Array) -> None:
        batch, head, first_query, span = query_block(place, inputs)
        first_query += worker * ROWS
        slope = inputs["slopes"][head] if "slopes" in inputs else None
        own = queries.wait(worker)

        def advance(step: Array, dq: Array) -> Array:
            kv = keys.wait(step) | values.wait(step)
            needs_mask = span.needs_mask(span.first + step)
            _, d_scores = _recompute(
                Tile(problem, _afresh(queries, worker, span.first + step), kv, 0, slope, needs_mask)
            )
            values.release(step)
            dq = pl.run_state(lambda ref: plgpu.wgmma(ref, d_scores, kv["k"]))(plgpu.ACC.init(dq))
            keys.release(step)
            return dq

        dq = lax.fori_loop(0, span.tiles, advance, pipeline.zeros(dq_ref.shape[-1]))
        pipeline.store((batch, head, first_query), (dq * problem.scale, own["q"], dq_ref))

    pipeline.specialise(lambda: load_for_queries(place, inputs, queries, keys, values), work)


def _key_kernel(
    problem: Problem,
    place: Place,
    inputs: dict[str, Ref],
    dk_ref: Ref,
    dv_ref: Ref,
    keys: Ring,
    queries: Ring,
    exchange: Exchange | None = None,
) -> None:
    batch, kv_head, block = place
    span = Span.read(inputs["spans"], batch, block)
    group = inputs["q"].shape[2] // inputs["k"].shape[2]

    def locate(step: Array) -> tuple[Array, Array]:
        """A step's head and tile. A group's heads are summed in the accumulators."""
        return kv_head * group + lax.rem(step, group), span.first + lax.div(step, group)

    def load() -> None:
        for worker in range(WORKERS):
            keys.fill(worker, inputs, (batch, kv_head, block * BLOCK + worker * ROWS))

        @pl.loop(0, span.tiles * group)
        def _(step: Array) -> None:
            head, index = locate(step)
            queries.fill(step, inputs, (batch, head, index * queries.rows))

    def work(worker: Array) -> None:
        first_key = block * BLOCK + worker * ROWS
        own = keys.wait(worker)
        if exchange:
            keys.wait(1 - worker)

        def advance(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            head, index = locate(step)
            slope = inputs["slopes"][head] if "slopes" in inputs else None
            # Transposed, so that P and dS are left operands and stay in registers.
            tile = Tile(
                problem,
                queries.wait(step),
                _afresh(keys, worker, index),
                1,
                slope,
                span.needs_mask(index),
            )
            weights, d_scores = _recompute(tile)
            if exchange:
                exchange.offer(step, worker, d_scores)

            def products(refs: tuple[Ref, Ref]) -> None:
                plgpu.wgmma(refs[0], d_scores, tile.queries["q"])
                plgpu.wgmma(refs[1], weights, tile.queries["d_out"])

            dk, dv = pl.run_state(products)(tuple(map(plgpu.ACC.init, sums)))
            queries.release(step)
            if exchange:
                at = (batch, head, index * queries.rows)
                exchange.add_to(inputs["dq"], at, step, worker, keys)
            return dk, dv

        zeros = pipeline.zeros(dk_ref.shape[-1])
        dk, dv = lax.fori_loop(0, span.tiles * group, advance, (zeros, zeros))
        if exchange:
            exchange.finish(span.tiles * group)
        pipeline.store(
            (batch, kv_head, first_key),
            (dk * problem.scale, own["k"], dk_ref),
            (dv, own["v"], dv_ref),
        )

    pipeline.specialise(load, work)
