"""Block sizes, and their choice for a chip."""

import dataclasses
from typing import NamedTuple

from orthoattn.errors import require

LANES = 128
MIB = 2**20

# The chips that have 128 MiB of vector memory a core, and those that have 16. The rest have 64.
_LARGE_VMEM = ("TPU v5 lite", "TPU v5e", "TPU v6 lite", "TPU v6e")
_SMALL_VMEM = ("TPU v2", "TPU v3", "TPU v4")
# The chips whose matrix units are 128 wide. Later ones have 256.
_NARROW_UNITS = (*_SMALL_VMEM, "TPU v5")


class Tiling(NamedTuple):
    """How a pass cuts a block into matrix products, which are unrolled."""

    keys: int
    queries: int
    # How many tiles the logits are started ahead of their use. The compiler keeps close to the
    # source's order, so without a lead the matrix units wait for each softmax.
    lead: int = 0


@dataclasses.dataclass(frozen=True)
class BlockSizes:
    """How the logits are cut up. Every size is a multiple of 128 and shrinks to fit the input.

    Attributes:
      block: The side of the square of logits that one grid step handles.
      forward: The tiles of a block in the forward pass.
      backward: The tiles of a block in the backward pass.
      span: The keys whose gradients stay in vector memory at once. The backward pass makes one
        kernel call a span.
      vmem_bytes: The vector memory that a kernel may use.
    """

    block: int = 1024
    forward: Tiling = Tiling(128, 128, lead=8)  # noqa: RUF009 (a tuple)
    backward: Tiling = Tiling(128, 1024, lead=1)  # noqa: RUF009
    span: int = 16384
    vmem_bytes: int = 64 * MIB

    def __post_init__(self) -> None:
        sizes = (self.block, self.span, *self.forward[:2], *self.backward[:2])
        require(
            all(size > 0 and size % LANES == 0 for size in sizes),
            f"block sizes must be positive multiples of {LANES}: {self}",
        )

    @classmethod
    def for_chip(cls, device_kind: str, head_size: int, itemsize: int) -> "BlockSizes":
        """The sizes for a `jax.Device.device_kind`; anything but a TPU gets a v5e's."""
        if "TPU" not in device_kind:
            device_kind = "TPU v5 lite"
        small, large = device_kind.startswith(_SMALL_VMEM), device_kind.startswith(_LARGE_VMEM)
        vmem_bytes = (15 if small else 96 if large else 48) * MIB
        # A float32 product takes six passes, so a smaller block is as long a stretch of work.
        block = 512 if small or itemsize == 4 or head_size > LANES else 1024
        # dK and dV each have a float32 sum and two output buffers, in at most half of the memory.
        key_bytes = 2 * round_up(head_size, LANES) * (4 + 2 * itemsize)
        span = max(vmem_bytes // 2 // key_bytes // block, 1) * block
        if device_kind.startswith(_NARROW_UNITS):
            return cls(block, span=span, vmem_bytes=vmem_bytes)
        return cls(block, Tiling(256, 256, lead=4), Tiling(256, 256, lead=2), span, vmem_bytes)

    def fit(self, q_length: int, kv_length: int) -> tuple[int, int]:
        """The queries and keys of a block, evened out so that little padding is needed.

        The two differ only if one of them covers its whole sequence. Otherwise the diagonal
        would cross the blocks in many different ways, each of which needs its own code.
        """
        length = max(q_length, kv_length)
        block = round_up(-(-length // -(-length // self.block)), LANES)
        return min(block, round_up(q_length, LANES)), min(block, round_up(kv_length, LANES))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
