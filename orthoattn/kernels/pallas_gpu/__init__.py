"""Flash attention for Hopper GPUs, in Mosaic GPU. `docs/kernels.md` has its limits.

A thread block owns 128 rows. One warpgroup streams tiles of the other side into shared memory by
TMA, and two take turns on the tensor cores, so that one's softmax overlaps the other's products.
A few heads run at a time, longest blocks first, so that their tiles stay in the L2 cache.

The backward pass takes seven products a tile, or five if it is fused. The interpreter cannot check
the waits for products, which it finishes at once: only hardware proves the synchronisation.

This file imports on any JAX; the kernels load on first use.
"""

import re

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from orthoattn.kernels.bias import T5Bias
from orthoattn.kernels.request import Request

_JAX_TO_COMPILE = (0, 11, 2)
_JAX_TO_INTERPRET = (0, 12, 1)
_MAX_HEAD_SIZE = 128  # Beyond it, the keys' and values' gradients do not fit in registers.
_MAX_LENGTH = 2**24  # Positions are float32.
_HOPPER = re.compile(r"\bG?H(20|100|200|800)\b")


def refusal(request: Request) -> str | None:
    _, length, _, size = request.q.shape
    if isinstance(request.position_bias, T5Bias):
        return "it has no T5 bias"
    if request.q.dtype != jnp.bfloat16:
        return f"it takes bfloat16, not {request.q.dtype}"
    if size > _MAX_HEAD_SIZE:
        return f"it takes head sizes up to {_MAX_HEAD_SIZE}, not {size}"
    if max(length, request.k.shape[1]) > _MAX_LENGTH:
        return f"it takes lengths up to {_MAX_LENGTH}"
    return request.array_refusal() or _platform_refusal(request)


def attend(request: Request, fused: bool = False) -> Float[Array, "batch q_length heads size"]:
    from orthoattn.kernels.pallas_gpu.flash import flash_attention

    return flash_attention(request, fused)


def _platform_refusal(request: Request) -> str | None:
    needed = _JAX_TO_INTERPRET if request.interpret else _JAX_TO_COMPILE
    if jax.__version_info__ < needed:
        return f"it needs jax {'.'.join(map(str, needed))} or newer, not {jax.__version__}"
    if request.interpret or _HOPPER.search(request.device_kind):
        return None
    if request.device_kind != "cpu":
        return f"it needs a Hopper GPU (H100, H200), not {request.device_kind}"
    if not request.traced:
        return "it needs a Hopper GPU, or interpret=True on a CPU"
    return None
