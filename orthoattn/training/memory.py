"""How much of one device's memory some arrays, or a compiled program, take."""

import math
from typing import Any

import jax


def bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def peak_bytes(compiled: jax.stages.Compiled) -> int | None:
    """What the compiler reserves on a device: arguments, results and temporaries."""
    memory = compiled.memory_analysis()
    if memory is None:
        return None
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
