"""TPU chips: their published figures, and stand-ins for them that the compiler accepts."""

import dataclasses
import re
from typing import Any

import jax
from jax.experimental import topologies

from orthoattn.errors import UserError, import_extra, require, suggestion

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """Rates are a second, from "How to Scale Your Model" (Austin et al., 2025)."""

    memory_bytes: int
    flops: float  # In bfloat16.
    interconnect_bytes: float  # Both ways along one axis of the slice.
    network_bytes: float  # A chip's share of its host's link to other slices.


CHIPS = {
    "v4": Chip(32 * GIB, 2.75e14, 9e10, 2.5e10 / 4),
    "v5e": Chip(16 * GIB, 1.97e14, 1e11, 2.5e10 / 8),
    "v5p": Chip(96 * GIB, 4.59e14, 2e11, 2.5e10 / 4),
    "v6e": Chip(32 * GIB, 9.2e14, 2e11, 2.5e10 / 8),
}


def find_topology(topology: str, slices: int) -> tuple[Chip, list[Any]]:
    """The chip that `v5e:16x16` names, and devices that can be compiled for but not run on."""
    parsed = re.fullmatch(r"(\w+):[1-9]\d*(x[1-9]\d*){1,2}", topology)
    if parsed is None:
        raise UserError(f"the topology must look like v5e:16x16 or v5p:4x4x8, not {topology}")
    name = parsed[1]
    require(name in CHIPS, f"the topology names an unknown chip, {name}: {suggestion(name, CHIPS)}")
    require(slices > 0, f"slices must be positive, not {slices}")
    import_extra("libtpu", "tpu", "compiling for a TPU")
    options = {"num_slices": slices} if slices > 1 else {}
    try:
        return CHIPS[name], topologies.get_topology_desc(topology, "tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"the TPU compiler refuses the topology {topology}: {error}") from error
