"""The queries' gradient as a by-product of the keys' kernel, which saves two products of seven.

Each block of keys adds its share to global memory, in an order that depends on timing.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from orthoattn.kernels.pallas_gpu import pipeline
from orthoattn.kernels.pallas_gpu.pipeline import ROWS, WORKERS, Index, Ref, Ring, plgpu

_SLOTS = 2
_COLUMNS = 64  # Of the gradient, that one worker computes.


class Exchange(NamedTuple):
    """The workers pool their dSᵀ and split dS K by columns, which halves the atomic additions.

    They meet at every step. A worker that has left one meeting knows that the other has finished
    the step before, so two slots suffice and no barrier can run ahead.
    """

    d_scores: Ref
    staging: Ref
    met: Ref

    @classmethod
    def of(cls, dtype: jnp.dtype) -> "Exchange":
        return cls(
            pipeline.swizzled((_SLOTS, WORKERS, ROWS, ROWS), dtype),
            pipeline.swizzled((WORKERS, ROWS, _COLUMNS), jnp.float32),
            plgpu.Barrier(num_arrivals=WORKERS, num_barriers=_SLOTS),
        )

    def offer(self, step: Array, worker: Array, d_scores: Array) -> None:
        slot = lax.rem(step, _SLOTS)
        self.d_scores[slot, worker] = d_scores
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.met.at[slot])

    def add_to(
        self, dq_ref: Ref, at: tuple[Index, Index, Index], step: Array, worker: Array, keys: Ring
    ) -> None:
        """Adds the step's dS K at (batch, head, first query). With a narrow head they alternate."""
        slot, part = lax.rem(step, _SLOTS), lax.rem(step + worker, WORKERS)
        parts = dq_ref.shape[-1] // _COLUMNS
        columns = pl.ds(part * _COLUMNS if parts > 1 else 0, _COLUMNS)
        plgpu.barrier_wait(self.met.at[slot])

        def product(ref: Ref) -> Array:
            for owner in range(WORKERS):
                d_scores = self.d_scores.at[slot, owner].transpose((1, 0))
                plgpu.wgmma(ref, d_scores, keys.view(owner)["k"].at[:, columns])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            return ref[...]

        @pl.when(parts == WORKERS or part == 0)
        def _() -> None:
            self.staging[worker] = pl.run_scoped(product, plgpu.ACC((ROWS, _COLUMNS), jnp.float32))
            plgpu.commit_smem()
            target = pipeline.window(dq_ref, at, ROWS).at[:, columns]
            plgpu.copy_smem_to_gmem(self.staging.at[worker], target, reduction_op="add")

    def finish(self, steps: Array) -> None:
        """Waits until the other worker has read this one's keys for the last time."""
        met = self.met.at[lax.rem(steps, _SLOTS)]
        plgpu.barrier_arrive(met)
        plgpu.barrier_wait(met)
