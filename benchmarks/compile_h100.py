"""Compiles the Mosaic GPU attention kernels for an H100, without one.

Prints what ptxas reports for each kernel, and fails if one spills registers or has its matrix
products serialised. These are static figures, not timings. Needs `jax[cuda12]==0.11.2`.
"""

import argparse
import contextlib
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", MOSAIC_GPU_DUMP_PTXAS="1")

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from orthoattn import kernels

HEADS = 16
OPTIONS = ("causal", "segments", "alibi", "window", "fused")
# The warpgroups trade registers within this allowance; with fewer, they would wait for ever.
REGISTERS = 168
FUSED_ALIBI_SPILL = 16  # Bytes. With both options, heads of 128 are four registers short.


@contextlib.contextmanager
def redirected_output(descriptor: int) -> Iterator[None]:
    """The compiler prints from C++, past `sys.stdout`."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def compile_for(device: jax.Device, length: int, size: int, options: tuple[str, ...]) -> int:
    """Compiles the forward and backward passes, and returns the bytes of temporary memory."""

    def run(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array, ids: jax.Array) -> tuple:
        def attend(*qkv: jax.Array) -> jax.Array:
            return kernels.attention(
                *qkv,
                causal="causal" in options,
                window=512 if "window" in options else None,
                segment_ids=ids if "segments" in options else None,
                position_bias=kernels.ALiBi.for_heads(HEADS) if "alibi" in options else None,
                backend="pallas_gpu_nondeterministic" if "fused" in options else "pallas_gpu",
            )

        out, pull = jax.vjp(attend, q, k, v)
        return out, pull(d_out)

    sharding = jax.sharding.SingleDeviceSharding(device)
    x = jax.ShapeDtypeStruct((2, length, HEADS, size), jnp.bfloat16, sharding=sharding)
    ids = jax.ShapeDtypeStruct((2, length), jnp.int32, sharding=sharding)
    memory = jax.jit(run).lower(x, x, x, x, ids).compile().memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes


def check(device: jax.Device, length: int, size: int, options: tuple[str, ...]) -> bool:
    """Prints one row of the table, and returns whether its kernels are sound."""
    with tempfile.TemporaryFile("w+") as log:
        with redirected_output(log.fileno()):
            temporary = compile_for(device, length, size, options)
        log.seek(0)
        text = log.read()
    sound, cells = True, []
    allowed = FUSED_ALIBI_SPILL if {"fused", "alibi"} <= set(options) else 0
    for name in ("forward", "dq", "dkv"):
        if name == "dq" and "fused" in options:
            cells.append("-")
            continue
        kernel = f"attention_{name}_"
        pattern = rf"properties for {kernel}.*?(\d+) bytes spill stores.*?Used (\d+) registers"
        found = re.search(pattern, text, re.DOTALL)
        if not found:
            sys.exit(f"ptxas did not report on {name}:\n{text}")
        spilled, registers = map(int, found.groups())
        serialised = bool(re.search(f"serialized.*{kernel}", text))
        sound &= registers == REGISTERS and spilled <= allowed and not serialised
        cells.append(f"{registers} / {spilled}" + " serialised" * serialised)
    label = ", ".join(options) or "none"
    print(f"| {size} | {label} | {' | '.join(cells)} | {temporary / 2**20:.2f} |")
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 64], help="head sizes")
    parser.add_argument("--only", nargs="*", choices=OPTIONS, help="default: every combination")
    arguments = parser.parse_args()
    target = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    subsets = (c for n in range(len(OPTIONS) + 1) for c in itertools.combinations(OPTIONS, n))
    combinations = [c for c in subsets if "causal" in c or "window" not in c]
    print(f"jax {jax.__version__}, batch 2, {HEADS} heads, length {arguments.length}")
    print("Each kernel: registers a thread at launch / bytes spilled")
    print("| head size | options | forward | dq | dk, dv | temporary MiB |")
    sound = [
        check(topology.devices[0], arguments.length, size, options)
        for size in arguments.sizes
        for options in (combinations if arguments.only is None else [tuple(arguments.only)])
    ]
    if not all(sound):
        sys.exit("a kernel spills, is serialised or has the wrong number of registers")


if __name__ == "__main__":
    main()
