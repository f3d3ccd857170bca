"""The device mesh, and the rules that map logical axis names onto it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from orthoattn.errors import require

Axes = tuple[str | None, ...]

RULES: dict[str, tuple[str, ...]] = {
    # Activations.
    "batch": ("data", "fsdp", "expert"),
    # The devices along the expert axis pool their rows, and each serves its own experts.
    "routed_batch": ("data", "fsdp"),
    "length": ("sequence",),
    # Attention needs whole sequences, so the sequence axis splits its heads instead (Ulysses).
    "attention_heads": ("tensor", "sequence"),
    # Weights, and the activations that they produce.
    "embed": ("fsdp", "sequence"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("expert",),
}


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis; one axis may be -1, and takes the devices that are left.

    `data` gives way when another axis is -1, so `mesh.fsdp=-1` alone means what it says.
    """

    data: int = -1
    fsdp: int = 1
    expert: int = 1
    sequence: int = 1
    tensor: int = 1

    def __post_init__(self) -> None:
        sizes = dataclasses.asdict(self)
        for axis, size in sizes.items():
            require(size > 0 or size == -1, f"mesh.{axis} must be positive or -1, not {size}")
        open_axes = [f"mesh.{a}" for a, size in sizes.items() if size == -1 and a != "data"]
        require(len(open_axes) < 2, f"only one of {' and '.join(open_axes)} can be -1")

    def sizes(self, num_devices: int) -> dict[str, int]:
        """The size of every axis on this many devices."""
        sizes = dataclasses.asdict(self)
        asked = " ".join(f"mesh.{axis}={size}" for axis, size in sizes.items())
        if list(sizes.values()).count(-1) == 2:
            sizes["data"] = 1
        left = num_devices // math.prod(size for size in sizes.values() if size > 0)
        sizes = {axis: left if size == -1 else size for axis, size in sizes.items()}
        require(
            math.prod(sizes.values()) == num_devices,
            f"{asked} does not divide the {num_devices} device(s) found: the sizes must multiply "
            f"to {num_devices}, and -1 takes the devices that are left",
        )
        return sizes


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Lays the devices out; only the data axis crosses the slow network between slices."""
    devices = list(devices or jax.devices())
    sizes = config.sizes(len(devices))
    data, *others = sizes.values()
    on_tpu = devices[0].platform == "tpu"
    num_slices = len({getattr(device, "slice_index", 0) for device in devices}) if on_tpu else 1
    if num_slices == 1:
        grid = mesh_utils.create_device_mesh(
            (data, *others), devices, allow_split_physical_axes=True
        )
    else:
        require(
            data % num_slices == 0,
            f"mesh.data is {data}, but must be a multiple of the {num_slices} slices",
        )
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // num_slices, *others),
            (num_slices, *[1] * len(others)),
            devices,
            allow_split_physical_axes=True,
        )
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def mesh_axes(mesh: Mesh | AbstractMesh, name: str | None, size: int) -> tuple[str, ...] | None:
    """The mesh axes that split a dimension: those of its rule that exist and divide it."""
    candidates = RULES[name] if name else ()
    if name == "batch":  # On a mesh with the caller's own names, rows are the safe thing to split.
        candidates += tuple(a for a in mesh.axis_names if not hasattr(MeshConfig, a))
    chosen = []
    for axis in candidates:
        ways = mesh.shape.get(axis, 1)
        if ways > 1 and size % ways == 0 and axis in mesh.auto_axes:
            chosen.append(axis)
            size //= ways
    return tuple(chosen) or None


def partition(mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
    """How an array with these logical axes is split over the mesh."""
    spec = [mesh_axes(mesh, a, n) for a, n in zip(axes, shape, strict=True)]
    if len(axes) > 1 and axes[-1] == "embed" and spec[-1]:
        # TPUs reduce-scatter a gradient by rows; by columns they all-reduce, at twice the cost.
        rows = (*(spec[-2] or ()), *spec[-1])
        if shape[-2] % math.prod(mesh.shape[axis] for axis in rows) == 0:
            spec[-2:] = rows, None
    return PartitionSpec(*spec)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an array's layout under a mesh made by `make_mesh`; elsewhere it does nothing."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or "fsdp" not in mesh.auto_axes:
        return x
    return jax.lax.with_sharding_constraint(x, partition(mesh, axes, x.shape))


def current_mesh(x: jax.Array) -> AbstractMesh:
    """The mesh in force, or else the one that `x` lies on; it may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if mesh.empty else mesh


def device_kind(x: jax.Array) -> str:
    """What `x` will be computed on: not the default device, when compiling for a pod."""
    return (current_mesh(x).abstract_device or jax.devices()[0]).device_kind
