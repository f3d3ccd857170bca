"""What the front door hands to a backend, and what a backend must offer."""

import dataclasses
from typing import Any, Protocol

import jax
from jaxtyping import Array, Float, Int

from orthoattn.kernels.bias import PositionBias


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Request:
    """One checked attention call. Query `i` stands at position `i + kv_length - q_length`.

    The segment ids are both given or both None. A query sees the keys of its own segment, and
    segment 0 sees nothing. A query that sees nothing gives zeros.
    """

    q: Float[Array, "batch q_length heads size"]
    k: Float[Array, "batch kv_length kv_heads size"]
    v: Float[Array, "batch kv_length kv_heads size"]
    q_segment_ids: Int[Array, "batch q_length"] | None
    kv_segment_ids: Int[Array, "batch kv_length"] | None
    bias: PositionBias | None
    causal: bool = _static()
    scale: float = _static()
    interpret: bool = _static()
    device_kind: str = _static()  # As `jax.Device.device_kind`: "cpu", "TPU v5 lite", ...


class Backend(Protocol):
    """A module that computes attention on one device's share of the batch and heads."""

    def refusal(self, request: Request) -> str | None:
        """Why the backend cannot serve the request, or None if it can."""

    def attend(self, request: Request) -> Float[Array, "batch q_length heads size"]:
        """The differentiable result, in the dtype of the queries."""
