"""All that needs a real GPU or TPU, within a time limit: the tests, and the timings of a 1B model.

Each part has a process and a share of the time, so one that hangs or crashes loses only its own
unfinished work. The JSON file is written again after each part.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from orthoattn.bench import report, timing, workloads
from orthoattn.config.launch import MeshConfig
from orthoattn.config.training import StepConfig, TrainConfig
from orthoattn.errors import UserError
from orthoattn.inference.scoring import Window, score_windows
from orthoattn.models import ModelConfig

ROOT = Path(__file__).resolve().parents[1]
# Of the time. What one part leaves passes on.
SHARES = {"tests": 12, "train": 3, "attention": 1, "backends": 2, "decoding": 2, "scoring": 2}
TESTS = (
    "tests/kernels/test_pallas_gpu.py",  # Races first.
    "tests/kernels/test_backends.py",
    "tests/models/test_on_accelerators.py",
)
KERNELS = {
    "gpu": ("cudnn", "pallas_gpu", "pallas_gpu_nondeterministic"),
    "tpu": ("pallas_tpu",),
    "cpu": ("xla",),
}
BILLION = ModelConfig(d_model=2048, num_layers=20, num_heads=16, dtype="bfloat16", recipe="tuned")
TINY = replace(BILLION, d_model=32, num_layers=1, num_heads=2)
CACHES: dict[str, dict[str, Any]] = {
    "keys and values": {},
    "keys and values, 4 bits": {"cache_bits": 4},
    "keys only": {"cache": "keys"},
    "keys only, 8 bits": {"cache": "keys", "cache_bits": 8},
    "keys only, 4 bits": {"cache": "keys", "cache_bits": 4},
    "grouped, 1 head": {"num_kv_heads": 1},
}
RESULT = "RESULT "  # Starts each line of a part's output that holds a table.

Tables = Iterator[tuple[str, list[timing.Workload]]]


def attention(model: ModelConfig, length: int, _: argparse.Namespace) -> Tables:
    for heads, window in ((1, None), (2, None), (1, length // 8)):
        config, arms = replace(model, num_heads=heads * model.num_heads), []
        shape = {"batch_size": 2, "length": length, "window": window}
        for backend in KERNELS[jax.default_backend()]:
            try:
                arm = replace(config, backend=backend)
                arms.append(workloads.attention(backend, arm, **shape))
            except UserError as refusal:
                print(refusal)
        yield f"T={length}, heads of {config.head_size}, window {window}", arms


def _steps(arms: dict[str, ModelConfig], length: int, arguments: argparse.Namespace) -> Tables:
    rows = arguments.rows * jax.device_count()
    recipe = StepConfig(train=TrainConfig(batch_size=rows, learning_rate=1e-4))
    shape = {"length": length // 2, "vocab_size": 8 * length, "mesh": MeshConfig(fsdp=-1)}
    steps = [
        workloads.train_step(name, replace(config, remat=arguments.remat), recipe, **shape)
        for name, config in arms.items()
    ]
    yield f"{rows} x {length // 2} tokens, AdamW", steps


def train(model: ModelConfig, length: int, arguments: argparse.Namespace) -> Tables:
    """The two models of the study `headline`."""
    frozen = replace(model, qk="shift", recipe="late_induction")
    return _steps({"learned": replace(model, qk="learned"), "shift": frozen}, length, arguments)


def backends(model: ModelConfig, length: int, arguments: argparse.Namespace) -> Tables:
    """Three layers, so that all the arms fit the device at once."""
    model = replace(model, num_layers=min(model.num_layers, 3), qk="shift")
    arms = {name: replace(model, backend=name) for name in KERNELS[jax.default_backend()]}
    return _steps(arms, length, arguments)


def decoding(model: ModelConfig, length: int, _: argparse.Namespace) -> Tables:
    """Two layers, which compile quickly, and a small vocabulary, which leaves the time to them."""
    model = replace(model, num_layers=min(model.num_layers, 2))
    shape = {"batch_size": 16, "length": length, "vocab_size": 256}
    arms = [
        workloads.decoding(name, replace(model, **settings), **shape)
        for name, settings in CACHES.items()
    ]
    yield f"{model.num_layers} layers, batch 16, T={length}", arms


def scoring(model: ModelConfig, length: int, _: argparse.Namespace) -> Tables:
    """Questions with four choices of 8 tokens, as `score` reads them, the host's work included."""
    vocab_size, size = 8 * length, length // 16 + 8
    network = replace(model, scan_layers=True).build(vocab_size=vocab_size)
    variables = jax.jit(network.init)(jax.random.key(0), np.zeros((1, 1), np.int32))
    texts = workloads.random_batch(length // 64 + 4, size, vocab_size)["inputs"]
    shared = np.hstack([texts[::4, :-8].repeat(4, 0)[: len(texts)], texts[:, -8:]])

    def arm(name: str, texts: np.ndarray, batch_tokens: int) -> timing.Workload:
        requests = [Window(tuple(text[:-1]), text[-8:]) for text in texts.tolist()]
        limits = {"max_length": length // 2, "batch_tokens": batch_tokens}
        run = functools.partial(score_windows, network, variables, requests, advance=id, **limits)
        return timing.Workload(f"{name}, batches of {batch_tokens}", run, texts.size)

    kinds = {"no shared question": texts, "shared questions": shared}
    arms = [arm(*kind, tokens) for kind in kinds.items() for tokens in (length // 4, 2 * length)]
    yield f"{model.num_layers} layers, {len(texts)} texts of {size} tokens", arms


PARTS = attention, train, backends, decoding, scoring


def measure(arguments: argparse.Namespace) -> None:
    model, length, rounds = (TINY, 16, 1) if arguments.tiny else (BILLION, 4096, 7)
    peak = 1e12 * (arguments.peak_tflops or 0) or timing.measure_peak_flops("bfloat16")
    part = {part.__name__: part for part in PARTS}[arguments.part]
    for title, arms in part(model, length, arguments):
        table = {"title": title, "devices": timing.describe_devices(), "peak_flops": peak}
        table["rows"] = timing.race(arms, rounds=rounds, peak_flops=peak)
        print(RESULT + json.dumps(table), flush=True)
        arms.clear()  # Frees the device for the next.


def run_part(name: str, seconds: float) -> dict[str, Any]:
    command = [str(Path(__file__).resolve()), *sys.argv[1:], "--part", name]
    if name == "tests":
        command = ["-m", "pytest", "-v", "-m", "device", *TESTS]
    environment = os.environ | {"ORTHOATTN_TEST_DEVICE": "1", "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        options: dict[str, Any] = {"cwd": ROOT, "env": environment, "stdout": output}
        start = time.monotonic()
        try:
            done = subprocess.run(
                [sys.executable, "-u", *command], stderr=output, timeout=seconds, **options
            )
            status = "failed" if done.returncode else "finished"
        except subprocess.TimeoutExpired:
            status = "out of time"
        output.seek(0)
        lines = output.read().splitlines()
    log = "\n".join(line for line in lines if not line.startswith(RESULT))
    return {
        "status": status,
        "seconds": time.monotonic() - start,
        "tests": dict(re.findall(r"^(tests/.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", log, re.M)),
        "tables": [json.loads(x.removeprefix(RESULT)) for x in lines if x.startswith(RESULT)],
        "log": log[-20_000:],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="on_device.json", metavar="FILE")
    parser.add_argument("--minutes", type=float, default=60, help="for everything; 60 by default")
    parser.add_argument("--only", nargs="+", choices=SHARES, default=SHARES)
    parser.add_argument("--peak-tflops", type=float, help="the data sheet's; measured by default")
    parser.add_argument("--rows", type=int, default=4, help="of the batch, on each device")
    parser.add_argument("--remat", action="store_true", help="for a device with less than 40 GB")
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        return measure(arguments)

    # This process starts no backend, so each part has the device to itself.
    results: dict[str, Any] = {}
    arguments.output.write_text("{}")  # A bad path fails before any device time is spent.
    deadline = time.monotonic() + 60 * arguments.minutes
    waiting = {name: share for name, share in SHARES.items() if name in arguments.only}
    for name in list(waiting):
        seconds = (deadline - time.monotonic()) / sum(waiting.values()) * waiting.pop(name)
        part = results[name] = run_part(name, seconds)
        arguments.output.write_text(json.dumps(results, indent=1))
        print(f"\n{name}: {part['status']} after {part['seconds']:.0f} s")
        print(*part["log"].splitlines()[-3:], sep="\n", flush=True)
        for table in part["tables"]:
            print(report.table(f"{table['title']}; {table['devices']}", table["rows"]), flush=True)
    sys.exit(any(part["status"] != "finished" for part in results.values()))


if __name__ == "__main__":
    main()
