"""Finds examples that are a file each, with the label in the folder's name or the file's."""

import fnmatch
import logging
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from orthoattn.data.discovery import SPLIT_WORDS, find_files, plain_name, some_names
from orthoattn.data.examples.config import ExamplesConfig
from orthoattn.data.examples.labelled import Example, Splits, tfds_examples
from orthoattn.data.tfds import TfdsSource
from orthoattn.errors import require

logger = logging.getLogger(__name__)

_Named = tuple[epath.Path, tuple[str, ...]]  # A file, and the folders from the root down to it.


def read_folders(
    path: str,
    extensions: tuple[str, ...],
    read: Callable[[epath.Path], Any],
    config: ExamplesConfig,
    whole_as: str | None,
) -> Splits:
    """Reads `CLASS/FILE` or `SPLIT/CLASS/FILE`, with any folders below the class."""
    root, found = find_files(path)
    files = [file for file in found if plain_name(file).endswith(extensions)]
    require(files, f"data.path: {path} has no {', '.join(extensions)} files")
    if others := sorted(set(found) - set(files)):
        logger.warning("%s: leaving out files of other kinds (%s)", path, some_names(others))
    splits = _by_split(path, [(file, file.parts[len(root.parts) : -1]) for file in files])
    if config.test_files:
        train = splits.get("train", [])
        pattern = config.test_files.lower()
        test = [named for named in train if fnmatch.fnmatchcase(named[0].name.lower(), pattern)]
        require(test or whole_as, f"examples.test_files={config.test_files} matches no file")
        if test:
            splits["train"] = sorted(set(train) - set(test), key=lambda named: str(named[0]))
            splits["test"] = splits.get("test", []) + test
    if whole_as:
        splits = {whole_as: splits.get(whole_as) or [x for part in splits.values() for x in part]}
    else:
        require(splits.get("train"), f"data.path: {path} has no files to train on")
        require(
            config.label_from == "name" or len({folders[:1] for _, folders in splits["train"]}) > 1,
            f"data.path: {path} needs a folder for each class. If the label is what comes before "
            "the first _ in a file's name, set examples.label_from=name",
        )
    return {
        split: [
            Example(read(file), _label(file, within, config), str(file)) for file, within in part
        ]
        for split, part in splits.items()
    }


def read_only_feature(source: TfdsSource, kind: str, config: ExamplesConfig) -> tuple[Any, Splits]:
    """A TFDS dataset's one feature of a kind, such as `Image`, and examples of its values."""
    import tensorflow_datasets as tfds

    features = source.features
    names = [n for n in features.keys() if isinstance(features[n], getattr(tfds.features, kind))]  # noqa: SIM118
    require(len(names) == 1, f"data.path: {source.path} has {len(names)} {kind} fields, not one")
    splits = tfds_examples(source, {"data.path": names[0]}, config.label_field)
    unpacked = {s: [e._replace(input=e.input[0]) for e in part] for s, part in splits.items()}
    return features[names[0]], unpacked


def _by_split(path: str, files: Sequence[_Named]) -> dict[str, list[_Named]]:
    def split_of(folders: tuple[str, ...]) -> str | None:
        return SPLIT_WORDS.get(folders[0].lower()) if folders else None

    # Beside `car/1.png`, the folder of `train/1.png` is a class.
    nested = any(split_of(folders) and len(folders) > 1 for _, folders in files)
    if not nested and not all(split_of(folders) for _, folders in files):
        return {"train": list(files)}
    splits: dict[str, list[_Named]] = {}
    for file, folders in files:
        splits.setdefault(split_of(folders) or "", []).append((file, folders[1:]))
    if others := [file for file, _ in splits.pop("", [])]:
        logger.warning("%s: leaving out the files in no split (%s)", path, some_names(others))
    return splits


def _label(file: epath.Path, folders: tuple[str, ...], config: ExamplesConfig) -> str | None:
    if config.label_from == "folder":
        return folders[0] if folders else None
    label, underscore, _ = file.name.partition("_")
    return label if underscore and label else None
