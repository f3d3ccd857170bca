"""A thread block of one loading and two computing warpgroups, and the rings between them.

A hardware barrier remembers only the parity of its phase, so no barrier may complete twice
before all of its waiters have seen the first completion. `Ring`, `Turns` and `fused.Exchange`
each say why that holds for theirs, and the kernels use no other barrier.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array

from orthoattn.kernels.pallas_gpu.schedule import BLOCK

plgpu: Any = mosaic_gpu  # Types are checked against the oldest JAX, which lacks parts of it.
Ref = Any
Index = Array | int
Place = tuple[Array, Array, Array]  # A thread block's batch row, head and block.

ROWS = 64  # One wgmma instruction's rows, and so one warpgroup's.
WORKERS = BLOCK // ROWS
# A thread block starts with 3 x 168 registers a thread, and the loader gives most of its away.
_WORKER_REGISTERS, _LOADER_REGISTERS = 240, 24
_CACHED_ROWS = 2**15  # Their keys and values take at most 16 MiB, a third of the L2 cache.


class Ring(NamedTuple):
    """Slots in shared memory that the loader fills and the workers read, step by step.

    `full` completes when a slot's copies have landed, `free` when both workers have released it.
    The loader refills a slot only after `free`, and a worker releases it only after `full`, so
    the two alternate. Both workers must wait for and release every step, in order. (Pallas
    synchronises a warpgroup before each copy, so none of the loader's four warps can lag a phase.)
    """

    buffers: dict[str, Ref]
    full: Ref
    free: Ref

    @classmethod
    def of(cls, slots: int, rows: int, arrays: dict[str, Array | None]) -> "Ring":
        """The scratch type for `rows` positions of each array that is not None."""
        buffers = {name: _buffer(slots, rows, x) for name, x in arrays.items() if x is not None}
        return cls(
            buffers,
            full=plgpu.Barrier(num_arrivals=len(buffers), num_barriers=slots),
            free=plgpu.Barrier(num_arrivals=WORKERS, num_barriers=slots),
        )

    def fill(self, step: Index, sources: dict[str, Ref], at: tuple[Index, Index, Index]) -> None:
        """Starts the copies from (batch, head, first position), once the slot is free."""
        slot = self._slot(step)
        pl.when(step >= self._slots)(lambda: plgpu.barrier_wait(self.free.at[slot]))
        for name, buffer in self.buffers.items():
            source = window(sources[name], at, self.rows)
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.full.at[slot])

    def wait(self, step: Index) -> dict[str, Ref]:
        slot = self._slot(step)
        plgpu.barrier_wait(self.full.at[slot])
        return self.view(slot)

    def view(self, slot: Index) -> dict[str, Ref]:
        return {name: buffer.at[slot] for name, buffer in self.buffers.items()}

    def release(self, step: Index) -> None:
        """Call once every wgmma that reads the slot has been awaited."""
        if any(len(buffer.shape) == 2 for buffer in self.buffers.values()):
            # Vectors are read by plain loads, which only a fence orders before the next copy.
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.free.at[self._slot(step)])

    @property
    def rows(self) -> int:
        return next(iter(self.buffers.values())).shape[1]

    @property
    def _slots(self) -> int:
        return next(iter(self.buffers.values())).shape[0]

    def _slot(self, step: Index) -> Index:
        return step % self._slots if isinstance(step, int) else lax.rem(step, self._slots)


class Turns(NamedTuple):
    """Makes the workers alternate on the tensor cores, so one's softmax hides behind the other.

    There is one token. A worker passes it only after taking it, so neither barrier can run ahead.
    Both workers must take the same number of turns.
    """

    barriers: Ref

    @classmethod
    def of(cls) -> "Turns":
        return cls(plgpu.Barrier(num_barriers=WORKERS))

    def start(self, worker: Array) -> None:
        pl.when(worker == 1)(lambda: self.give(worker))

    def take(self, worker: Array) -> None:
        plgpu.barrier_wait(self.barriers.at[worker])

    def give(self, worker: Array) -> None:
        plgpu.barrier_arrive(self.barriers.at[1 - worker])


def specialise(load: Callable[[], None], work: Callable[[Array], None]) -> None:
    """Runs `work` on each worker, with its index, and `load` on the last warpgroup."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup < WORKERS)
    def _() -> None:
        plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
        work(warpgroup)

    @pl.when(warpgroup == WORKERS)
    def _() -> None:
        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        load()


def store(at: tuple[Index, Index, Index], *results: tuple[Array, Ref, Ref]) -> None:
    """Writes each (value, staging buffer, destination) at (batch, head, first position)."""
    for value, buffer, _ in results:
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for _, buffer, destination in results:
        plgpu.copy_smem_to_gmem(buffer, window(destination, at, ROWS))
    plgpu.wait_smem_to_gmem(0)


def launch(
    kernel: Callable[..., None],
    inputs: dict[str, Array | None],
    outputs: list[Any],
    scratch: list[Any],
    *,
    name: str,
    interpret: bool,
) -> list[Array]:
    """Calls `kernel(place, inputs, *outputs, *scratch)` for each `BLOCK` rows of the first output.

    A few heads at a time run block by block. Their streamed tiles then stay in the L2 cache, and
    all their longest blocks start first, where head by head the last would end the grid late.
    """
    present = {key: x for key, x in inputs.items() if x is not None}
    batch, length, heads, _ = outputs[0].shape
    blocks, fitting = length // BLOCK, max(_CACHED_ROWS // length, 1)
    together = max(n for n in range(1, fitting + 1) if batch * heads % n == 0)

    def body(*refs: Ref) -> None:
        section, rest = _divide(lax.axis_index("grid"), together * blocks)
        block, member = _divide(rest, together)
        place = (*_divide(section * together + member, heads), block)
        kernel(place, dict(zip(present, refs, strict=False)), *refs[len(present) :])

    call = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        scratch_types=scratch,
        grid=(batch * heads * blocks,),
        grid_names=("grid",),
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )
    with jax.enable_x64(False):  # Indices are int32, whatever the caller's default.
        return call(*present.values())


def _divide(index: Array, by: int) -> tuple[Array, Array]:
    """`divmod`, without the instructions that negative numbers would need."""
    return lax.div(index, by), lax.rem(index, by)


def zeros(columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def _buffer(slots: int, rows: int, x: Array) -> Any:
    if x.ndim < 4:
        return plgpu.SMEM((slots, rows), x.dtype)
    return swizzled((slots, rows, x.shape[-1]), x.dtype)


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """The scratch type of matrices in the layout that wgmma reads."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))


def window(ref: Ref, at: tuple[Index, Index, Index], rows: int) -> Ref:
    batch, head, first = at
    positions = pl.ds(first, rows)
    match len(ref.shape):
        case 4:  # Queries, keys, values and their gradients.
            return ref.at[batch, positions, head]
        case 3:  # Softmax statistics.
            return ref.at[batch, head, positions]
        case 2:  # Segment ids.
            return ref.at[batch, positions]
        case _:  # Positions.
            return ref.at[positions]
