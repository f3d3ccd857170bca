"""Flash attention for TPUs, in Pallas. `docs/kernel-tpu.md` has the design and the figures."""

from orthoattn.kernels.pallas_tpu.backend import attend, refusal
from orthoattn.kernels.pallas_tpu.blocks import BlockSizes, Tiling

__all__ = ["BlockSizes", "Tiling", "attend", "refusal"]
