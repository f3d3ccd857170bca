"""The forward kernel: each block of queries streams the keys and values it can see."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from orthoattn.kernels.pallas_gpu import pipeline
from orthoattn.kernels.pallas_gpu.pipeline import (
    ROWS,
    WORKERS,
    Index,
    Place,
    Ref,
    Ring,
    Turns,
    plgpu,
)
from orthoattn.kernels.pallas_gpu.schedule import BLOCK
from orthoattn.kernels.pallas_gpu.scores import Problem, Span, Tile, spread, vector

_TILE = 128
_SLOTS = 2
_LOWEST = -1e30  # A finite first maximum: -inf minus -inf would be NaN in a masked row.


def forward(
    q: Float[Array, "batch q_length heads size"],
    k: Float[Array, "batch kv_length kv_heads size"],
    v: Float[Array, "batch kv_length kv_heads size"],
    problem: Problem,
) -> tuple[Float[Array, "batch q_length heads size"], Float[Array, "batch heads q_length"]]:
    """The output and each query's base-2 log-sum-exp, which is +inf if it sees nothing."""
    batch, length, heads, _ = q.shape
    q_labels, kv_labels = problem.labels(q, k)
    queries, keys = {"q": q, **q_labels}, {"k": k, **kv_labels}
    out, lse = pipeline.launch(
        functools.partial(_kernel, problem),
        {**queries, **keys, "v": v, "slopes": problem.slopes, "spans": problem.spans(q, k, _TILE)},
        [q, jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)],
        [
            Ring.of(WORKERS, ROWS, queries),
            Ring.of(_SLOTS, _TILE, keys),
            Ring.of(_SLOTS, _TILE, {"v": v}),
            Turns.of(),
            plgpu.SMEM((WORKERS, ROWS), jnp.float32),
        ],
        name="attention_forward",
        interpret=problem.interpret,
    )
    return out, lse


def query_block(place: Place, inputs: dict[str, Ref]) -> tuple[Array, Array, Array, Span]:
    """This thread block's batch row, head, first query and span."""
    batch, head, block = place
    # Later queries see more keys when causal: starting with them shortens the grid's tail.
    block = inputs["q"].shape[1] // BLOCK - 1 - block
    return batch, head, block * BLOCK, Span.read(inputs["spans"], batch, block)


def load_for_queries(
    place: Place, inputs: dict[str, Ref], queries: Ring, keys: Ring, values: Ring
) -> None:
    """The loader's job for a block of queries: their own rows, then the tiles of their span."""
    batch, head, first_query, span = query_block(place, inputs)
    kv_head = lax.div(head, inputs["q"].shape[2] // inputs["k"].shape[2])
    for worker in range(WORKERS):
        queries.fill(worker, inputs, (batch, head, first_query + worker * ROWS))

    @pl.loop(0, span.tiles)
    def _(step: Array) -> None:
        at = (batch, kv_head, (span.first + step) * keys.rows)
        keys.fill(step, inputs, at)
        values.fill(step, inputs, at)


def _kernel(
    problem: Problem,
    place: Place,
    inputs: dict[str, Ref],
    out_ref: Ref,
    lse_ref: Ref,
    queries: Ring,
    keys: Ring,
    values: Ring,
    turns: Turns,
    lse_buffer: Ref,
) -> None:
    def work(worker: Array) -> None:
        batch, head, first_query, span = query_block(place, inputs)
        slope = inputs["slopes"][head] if "slopes" in inputs else None
        turns.start(worker)
        own = queries.wait(worker)

        def add_values(step: Index, out: Array, weights: Array) -> Array:
            """Ends the turn, and awaits every product in flight."""

            def product(out_ref: Ref) -> None:
                plgpu.wgmma(out_ref, weights, values.wait(step)["v"])
                turns.give(worker)

            out = pl.run_state(product)(plgpu.ACC.init(out))
            values.release(step)
            return out

        def advance(step: Index, state: tuple) -> tuple:
            """One turn multiplies this step's keys and the last step's values; softmax follows."""
            out, weights, peak, total = state
            tile = Tile(problem, own, keys.wait(step), 0, slope, span.needs_mask(span.first + step))

            def products(scores_ref: Ref) -> tuple[Array, Array]:
                turns.take(worker)
                plgpu.wgmma(scores_ref, own["q"], tile.keys["k"].transpose((1, 0)))
                if weights is None:
                    turns.give(worker)
                    return out, scores_ref[...]
                return add_values(step - 1, out, weights), scores_ref[...]

            out, scores = pl.run_scoped(products, plgpu.ACC((ROWS, _TILE), jnp.float32))
            scores = tile.mask(tile.add_bias(scores), -jnp.inf)
            keys.release(step)
            new_peak = jnp.maximum(peak, scores.max(axis=1) * problem.gain)
            decay = jnp.exp2(peak - new_peak)
            weights = jnp.exp2(scores * problem.gain - spread(new_peak, scores.shape, 0))
            out *= spread(decay, out.shape, 0)
            total = total * decay + weights.sum(axis=1)
            # Or the compiler may move the softmax into the next turn.
            return lax.optimization_barrier((out, weights.astype(out_ref.dtype), new_peak, total))

        state = advance(0, (pipeline.zeros(out_ref.shape[-1]), None, _rows(_LOWEST), _rows(0)))
        out, weights, peak, total = lax.fori_loop(1, span.tiles, advance, state)
        turns.take(worker)
        out = add_values(span.tiles - 1, out, weights)

        if "q_ids" in own:
            total = jnp.where(vector(own["q_ids"], 0) == 0, 0.0, total)
        out *= spread(jnp.where(total == 0, 0.0, 1 / total), out.shape, 0)
        lse = jnp.where(total == 0, jnp.inf, peak + jnp.log(total) * math.log2(math.e))
        pipeline.store(
            (batch, head, first_query + worker * ROWS),
            (out, own["q"], out_ref),
            (lse, lse_buffer.at[worker], lse_ref),
        )

    pipeline.specialise(lambda: load_for_queries(place, inputs, queries, keys, values), work)


def _rows(value: float) -> Array:
    return plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
