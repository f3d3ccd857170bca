"""Flash attention for TPUs, in Pallas. `docs/kernel-tpu.md` has the design and the figures."""

from orthoattn.kernels.pallas_tpu.backend import attend, refusal
from orthoattn.kernels.pallas_tpu.blocks import BlockSizes

__all__ = ["BlockSizes", "attend", "refusal"]
