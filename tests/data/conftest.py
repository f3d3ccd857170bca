"""Small corpora, and an independent way to read a prepared one back."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader

from orthoattn.data import DataConfig, prepare


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache for each test."""
    folder = tmp_path / "cache [1]"
    monkeypatch.setenv("ORTHOATTN_CACHE", str(folder))
    return folder


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes or JSON Lines texts to a file under `tmp_path/in`."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps({"text": text}) + "\n" for text in content)
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load():
    """`prepare`, with the config's fields as keywords."""

    def load(path, *, whole_as=None, use=None, **fields):
        path = tuple(map(str, path)) if isinstance(path, list) else str(path)
        return prepare(DataConfig(path=path, **fields), tokenizer=use, whole_as=whole_as)

    return load


@pytest.fixture(scope="session")
def prose():
    """Seeded lines of made-up words."""

    def prose(lines, seed=0, letters="abcdefghijklmnopé中"):
        rng = random.Random(seed)
        words = ["".join(rng.choices(letters, k=rng.randint(1, 7))) for _ in range(300)]
        return "".join(" ".join(rng.choices(words, k=8)) + "\n" for _ in range(lines))

    return prose


@pytest.fixture(scope="session")
def stored():
    """The documents of a split as lists of ids, parsed by Protocol Buffers from the shards."""
    from tensorflow_datasets.proto import tf_example_pb2

    def stored(corpus, split):
        [folder] = corpus.folders
        content = b""
        for shard in sorted(Path(folder).glob(f"*-{split}.array_record-*")):
            for record in ArrayRecordReader(str(shard)).read_all():
                example = tf_example_pb2.Example.FromString(record)
                content += example.features.feature["tokens"].bytes_list.value[0]
        size = corpus.tokenizer.vocab_size
        documents = []
        for token in np.frombuffer(
            content, "u1" if size <= 256 else "<u2" if size <= 65536 else "<u4"
        ).tolist():
            if token == corpus.tokenizer.separator:
                documents.append([])
            else:
                documents[-1].append(token)
        return documents

    return stored


@pytest.fixture(scope="session")
def texts(stored):
    """The documents of a split, decoded."""
    return lambda corpus, split="train": [corpus.tokenizer.decode(d) for d in stored(corpus, split)]
