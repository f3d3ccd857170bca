"""`orthoattn prepare`."""

import argparse
import dataclasses

from orthoattn.cli.arguments import add_config, add_json, print_fields, print_json, read_config
from orthoattn.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from orthoattn.data import Corpus
    from orthoattn.tasks import TASKS

    config = read_config(arguments)
    corpus = TASKS[config.task].open(config)
    require(isinstance(corpus, Corpus), f"task={config.task} has nothing to prepare")
    assert isinstance(corpus, Corpus)
    folders = [str(folder) for folder in corpus.folders]
    if arguments.json:
        splits = {name: dataclasses.asdict(size) for name, size in corpus.splits.items()}
        print_json(
            {"folders": folders, "vocab_size": corpus.tokenizer.vocab_size, "splits": splits}
        )
        return
    sizes = {
        name: f"{size.tokens:,} tokens, {size.bytes:,} bytes, {size.documents:,} documents"
        for name, size in corpus.splits.items()
    }
    print_fields(
        {"dataset": ", ".join(folders), "vocabulary": corpus.tokenizer.vocab_size, **sizes}
    )
