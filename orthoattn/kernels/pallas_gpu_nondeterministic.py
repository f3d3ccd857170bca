"""`pallas_gpu` with a fused backward pass. The queries' gradient rounds differently in each run."""

from jaxtyping import Array, Float

from orthoattn.kernels import pallas_gpu
from orthoattn.kernels.request import Request


def refusal(request: Request) -> str | None:
    return pallas_gpu.refusal(request)


def attend(request: Request) -> Float[Array, "batch q_length heads size"]:
    return pallas_gpu.attend(request, fused=True)
