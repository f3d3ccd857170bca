"""Measures `prepare` and the training pipeline as a corpus grows.

    python benchmarks/data_pipeline.py wikitext-2/wiki.train.tokens.gz

The file is repeated into one larger file for each scale. Each measurement runs in a new process,
so that imports count and peak memory is its own.
"""

import argparse
import contextlib
import itertools
import json
import os
import platform
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Rows a host, tokens a row and steps to time: a pod's host, and the small presets.
SHAPES = ((64, 2048, 200), (16, 128, 2000))


def measure(stage: str, text: str, tokenizer: str) -> dict[str, float]:
    """Runs one stage, `prepare` or `train`, in this process."""
    start = time.perf_counter()
    from orthoattn.data import DataConfig, prepare

    corpus = prepare(DataConfig(text, tokenizer=tokenizer))
    seconds = time.perf_counter() - start
    if stage == "prepare":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "tokens, M": sum(size.tokens for size in corpus.splits.values()) / 1e6,
            "prepare, s": seconds,
            "peak RSS, MB": peak * (1 if sys.platform == "darwin" else 1024) / 1e6,
        }
    results = {"open, s": seconds}
    for rows, seq_len, steps in SHAPES:
        corpus = prepare(DataConfig(text, tokenizer=tokenizer, seq_len=seq_len))
        with contextlib.closing(corpus.train_batches(batch_size=rows, seed=0)) as batches:
            next(batches)
            results.setdefault("first batch, s", time.perf_counter() - start)
            begin = time.perf_counter()
            tokens = sum(int(b["weights"].sum()) for b in itertools.islice(batches, steps))
            results[f"M tokens/s at {rows} x {seq_len}"] = (
                tokens / (time.perf_counter() - begin) / 1e6
            )
    return results


def measure_scale(corpus: Path, scale: int, tokenizer: str) -> dict[str, float]:
    """Measures `scale` copies of the corpus, from an empty cache."""
    from orthoattn.data.files import as_path, open_binary

    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / corpus.name.removesuffix(".gz")
        with text.open("wb") as target:
            for _ in range(scale):
                with open_binary(as_path(corpus)) as source:
                    shutil.copyfileobj(source, target)
        results = {"scale": scale, "text, MB": text.stat().st_size / 1e6}
        environment = os.environ | {"ORTHOATTN_CACHE": f"{folder}/cache"}
        for stage in ("prepare", "train"):
            command = [sys.executable, __file__, str(text), "--tokenizer", tokenizer]
            output = subprocess.check_output([*command, "--stage", stage], env=environment)
            results |= json.loads(output)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a text file, or a folder with one named train")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10, 100])
    parser.add_argument("--tokenizer", default="bpe")
    parser.add_argument("--stage", choices=["prepare", "train"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        print(json.dumps(measure(args.stage, str(args.corpus), args.tokenizer)))
        return

    from orthoattn.data.discovery import find_splits

    files = find_splits(str(args.corpus)).get("train", [])
    if len(files) != 1:
        parser.error(f"{args.corpus} must have one training file, not {len(files)}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(f"{platform.platform()}, Python {platform.python_version()}, cores: {cores}\n")
    for index, scale in enumerate(args.scales):
        results = measure_scale(Path(files[0]), scale, args.tokenizer)
        if index == 0:
            print("|", " | ".join(results), "|\n|" + " ---: |" * len(results))
        print("|", " | ".join(f"{round(v, 2):g}" for v in results.values()), "|", flush=True)


if __name__ == "__main__":
    main()
