"""Counts the instruction bundles that attention executes on a v5e: ours against JAX's splash.

    python benchmarks/tpu_bundles.py            # splash at its best blocks
    python benchmarks/tpu_bundles.py --search   # finds those blocks again; about 10 minutes

It needs `jax[tpu]` and no TPU. The figures are static: they come from the compiler's schedule, with
each loop and branch weighed by how often it runs, and leave out all waiting for memory.
"""

import argparse
import dataclasses
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

DUMPS = tempfile.TemporaryDirectory(prefix="tpu_bundles")
# Set before JAX loads. The first keeps libtpu from asking a cloud metadata server.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    LIBTPU_INIT_ARGS=(
        f"--xla_jf_dump_to={DUMPS.name} --xla_jf_dump_llo_text=true "
        "--xla_jf_dump_llo_pass_label_regex=final_bundles|packed-bundles-post-ra "
        "--xla_tpu_scoped_vmem_limit_kib=98304"  # Splash gets as much vector memory as we take.
    ),
)

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.experimental.pallas.ops.tpu import splash_attention as splash  # noqa: E402

from orthoattn.kernels import attention  # noqa: E402
from orthoattn.kernels.pallas_tpu import BlockSizes  # noqa: E402

HEADS, LENGTH, SIZE = 16, 4096, 128
# The final code drops bundles in which the core only waits for a unit; an earlier pass has them.
LISTINGS = {"bundles": "final_bundles", "with stalls": "packed-bundles-post-ra"}


class Splash(NamedTuple):
    """Splash's (queries, keys, keys a product) in each pass, and its other settings."""

    forward: tuple[int, int, int]
    backward: tuple[int, int, int]
    fused: bool = True
    transposed: str = ""  # Which of q, k and v have the sequence as their minor axis.


BEST = Splash((1024, 1024, 512), (1024, 1024, 1024), transposed="k")
# The passes are separate kernels, so one compilation tries a shape for both.
SHAPES = [
    (256, 256, 256),
    (256, 1024, 1024),
    (512, 512, 256),
    (512, 512, 512),
    (512, 1024, 512),
    (512, 1024, 1024),
    (512, 2048, 512),
    (1024, 512, 512),
    (1024, 1024, 128),
    (1024, 1024, 256),
    (1024, 1024, 512),
    (1024, 1024, 1024),
    (1024, 2048, 512),
    (2048, 1024, 512),
    (2048, 2048, 512),
]


@dataclasses.dataclass
class Region:
    """A loop's body, or the code that a forward branch skips."""

    name: str
    is_loop: bool = False
    trips: int = 1
    bundles: int = 0  # Without the children's.
    has_vector_work: bool = False  # With the children's.
    children: list["Region"] = dataclasses.field(default_factory=list)

    def executed(self) -> int:
        """The bundles of one entry, if every branch inside is taken."""
        return self.trips * (self.bundles + sum(child.executed() for child in self.children))


def parse(listing: str) -> Region:
    stack = [Region("program")]

    def enter(region: Region) -> None:
        stack[-1].children.append(region)
        stack.append(region)

    for label, code in re.findall(r"^ *(?:0x[0-9a-f]+|\d+) +(\w*): (.*)", listing, re.MULTILINE):
        while label == "PF" and re.search(rf"End (empty )?region {stack[-1].name}\b", code):
            stack.pop()
        if label == "LB":
            enter(Region("loop", is_loop=True))
        stack[-1].bundles += 1
        if re.search(r"= v(st|matmul)", code):
            for region in stack:
                region.has_vector_work = True
        if trips := re.search(r"(\d+) /\* loop exit test", code):
            next(region for region in reversed(stack) if region.is_loop).trips = int(trips[1])
        if target := re.search(r"sbr\.rel .*?(?:\$region|region = )(\d+)", code):
            if re.search(rf"LB: .*Start region {target[1]}\b", listing):
                assert stack.pop().is_loop, "a loop that ends inside a branch"
            else:
                enter(Region(target[1]))
    assert len(stack) == 1, "a region that never ends"
    return stack[0]


def kernel_bundles(program: Region, steps: int, branches: list[int]) -> int:
    """The bundles of a Pallas kernel, given how often a head runs each of its `pl.when`s."""
    (grid,) = (region for region in program.children if region.is_loop)
    assert grid.trips == HEADS * steps + 2, "the grid is not as expected"  # Two fill the pipeline.
    *copies, body = (region for region in grid.children if region.has_vector_work)
    whens = [region for region in body.children if region.has_vector_work]
    total = program.executed() - 2 * body.executed()
    # Only splash's transposed layouts copy inputs here, on some steps. It is not charged for that.
    total -= grid.trips * sum(region.executed() for region in copies)
    for region, runs in zip(whens, branches, strict=True):
        total -= HEADS * (steps - runs) * region.executed()
    return total


def xla_bundles(program: Region, instruction: str) -> int:
    """The bundles of an XLA operation, whose loop has extra trips that only move data."""
    if bounds := re.search(r'"iteration_bounds":\[(.*?)\]', instruction):
        for region in program.children:
            if region.is_loop:
                region.trips = min(region.trips, math.prod(map(int, re.findall(r"\d+", bounds[1]))))
    return program.executed()


Schedules = dict[str, tuple[str, int, list[int]]]  # Kernel name: its pass, steps and branches.
Counts = dict[str, dict[str, float]]  # Listing: part: bundles a head.


def count(attend: Callable[..., Any], kernels: Schedules) -> Counts:
    """Compiles the output and gradients of `attend`, which takes [heads, length, size] arrays."""

    def step(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(d_out)

    device = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    chip = jax.NamedSharding(jax.sharding.Mesh([device], ("chip",)), jax.P())
    x = jax.ShapeDtypeStruct((HEADS, LENGTH, SIZE), jnp.bfloat16, sharding=chip)
    for path in Path(DUMPS.name).iterdir():
        path.unlink()
    hlo = jax.jit(step).lower(x, x, x, x).compile().as_text() or ""
    counts = {kind: dict.fromkeys(("forward", "backward", "XLA"), 0.0) for kind in LISTINGS}
    for kind, suffix in LISTINGS.items():
        for name, instruction, listing in listings(hlo, suffix):
            if name.startswith(tuple(kernels)):
                part, steps, runs = next(kernels[key] for key in kernels if name.startswith(key))
                counts[kind][part] += kernel_bundles(parse(listing), steps, runs) / HEADS
            else:
                assert "tpu_custom_call" not in instruction, f"no schedule for {name}"
                counts[kind]["XLA"] += xla_bundles(parse(listing), instruction) / HEADS
        assert counts[kind]["forward"], "the compiler wrote no listing"
    return counts


def listings(hlo: str, suffix: str) -> Iterator[tuple[str, str, str]]:
    """The name, HLO text and machine code of each operation."""
    for path in Path(DUMPS.name).iterdir():
        name = re.fullmatch(rf"\d+-(.*)-\d+-{suffix}\.txt", path.name)
        if name and (instruction := re.search(rf"%{re.escape(name[1])} = .*", hlo)):
            yield name[1], instruction[0], path.read_text()


def count_ours() -> Counts:
    def attend(*qkv: jax.Array) -> jax.Array:
        q, k, v = (x.swapaxes(0, 1)[None] for x in qkv)
        return attention(q, k, v, causal=True, backend="pallas_tpu")[0].swapaxes(0, 1)

    rows = LENGTH // BlockSizes.for_chip("TPU v5 lite", SIZE, itemsize=2).block
    steps = rows * (rows + 1) // 2
    row = [rows, rows, steps - rows, rows]  # Start, diagonal block, unmasked block, end.
    return count(
        attend,
        {
            "orthoattn_forward": ("forward", steps, row),
            "orthoattn_backward": ("backward", steps, [1, *row, 1]),
        },
    )


def count_splash(settings: Splash) -> Counts:
    def schedule(shape: tuple[int, int, int], *, by_keys: bool = False) -> tuple[int, list[int]]:
        rows, columns = LENGTH // shape[0], LENGTH // shape[1]
        visible = sum(math.ceil((row + 1) * shape[0] / shape[1]) for row in range(rows))
        ends = columns if by_keys else rows
        return rows * columns, [ends, visible, ends]

    forward, backward, fused, transposed = settings
    options: dict[str, Any] = {f"{x}_layout": splash.QKVLayout.SEQ_MINOR for x in transposed}
    if not fused:
        options.update(block_q_dq=backward[0], block_kv_dq=backward[1])
    sizes = splash.BlockSizes(*forward, *backward, use_fused_bwd_kernel=fused, **options)
    mask = splash.MultiHeadMask([splash.CausalMask((LENGTH, LENGTH))] * HEADS)
    # Splash leaves the scaling of q to its caller. It is not charged for that.
    return count(
        splash.make_splash_mha_single_device(mask, block_sizes=sizes),
        {
            "splash_mha_fwd": ("forward", *schedule(forward)),
            "splash_mha_dkv": ("backward", *schedule(backward, by_keys=True)),
            "splash_mha_dq": ("backward", *schedule(backward)),
        },
    )


def report(name: object, counts: Counts) -> Counts:
    print(name)
    for kind, parts in counts.items():
        columns = (f"{part} {n:7,.0f}" for part, n in parts.items())
        print(f"  {kind:12}", *columns, f"total {sum(parts.values()):7,.0f}", sep="  ", flush=True)
    return counts


def search() -> Splash:
    def bundles(settings: Splash) -> dict[str, float]:
        return report(settings, count_splash(settings))["bundles"]

    tried = {shape: bundles(Splash(shape, shape)) for shape in SHAPES}
    best = Splash(
        min(tried, key=lambda shape: tried[shape]["forward"]),
        min(tried, key=lambda shape: tried[shape]["backward"] + tried[shape]["XLA"]),
    )
    finalists = best, best._replace(fused=False), *(best._replace(transposed=x) for x in "qkv")
    return min(finalists, key=lambda settings: sum(bundles(settings).values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--search", action="store_true", help="search splash's block sizes")
    arguments = parser.parse_args()
    print(f"Static counts a head, jax {jax.__version__}: v5e, causal, bfloat16, {LENGTH} x {SIZE}")
    ours = report("orthoattn", count_ours())
    best = search() if arguments.search else BEST
    theirs = report(f"best: {best}", count_splash(best))
    for kind in LISTINGS:
        a, b = sum(ours[kind].values()), sum(theirs[kind].values())
        kernels = (a - ours[kind]["XLA"]) / (b - theirs[kind]["XLA"])
        print(f"orthoattn / splash, {kind}: {a / b:.3f} ({kernels:.3f} for the kernels alone)")


if __name__ == "__main__":
    main()
