"""Reads `tfds:NAME` through ArrayRecord, which needs no TensorFlow."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from orthoattn.data.discovery import SPLIT_WORDS, SPLITS
from orthoattn.errors import UserError, require, suggestion

logger = logging.getLogger(__name__)

PREFIX = "tfds:"
_RECORDS_AT_ONCE = 256
_PACKAGES = {"apache_beam": "apache-beam", "PIL": "pillow", "cv2": "opencv-python"}


def is_tfds(path: str) -> bool:
    return path.startswith(PREFIX)


class TfdsSource:
    """A dataset in TFDS's own folder, which is downloaded and prepared if it is not there.

    Attributes:
        splits: TFDS's name for each of our splits.
        description: The file that changes whenever the dataset is prepared anew.
    """

    def __init__(
        self, path: str, whole_as: str | None = None, words: Mapping[str, str] = SPLIT_WORDS
    ) -> None:
        """`words` gives our split for each name that TFDS may use."""
        self.path = path
        self._builder = _builder(path)
        self.features = self._builder.info.features
        self.description = epath.Path(self._builder.data_dir) / "dataset_info.json"
        names = list(self._builder.info.splits)
        found = {words[name]: name for name in names if name in words}
        if len(names) == 1:
            found = {whole_as or "train": names[0]}
        needed = whole_as or "train"
        require(needed in found, f"data.path: {path} has no {needed} split, only {names}")
        self.splits = {s: found[s] for s in ([whole_as] if whole_as else SPLITS) if s in found}
        if words is SPLIT_WORDS and (others := sorted(set(names) - set(found.values()))):
            logger.warning("%s: leaving out the splits %s", path, ", ".join(others))

    def feature(self, key: str, field: str) -> Any:
        """The feature that the setting `key` names; `a/b` is the field `b` within `a`."""
        feature = self.features
        for name in field.split("/"):
            known = list(feature.keys()) if hasattr(feature, "keys") else []
            hint = suggestion(name, known) if known else "it has no fields there"
            require(name in known, f"{key}={field}: {self.path} has no field {name!r}; {hint}")
            feature = feature[name]
        return feature

    def rows(self, split: str, fields: Mapping[str, str]) -> Iterator[tuple[str, list[Any]]]:
        """Where each record is, and its value of each field. `fields` is keyed by setting."""
        for key, field in fields.items():
            self.feature(key, field)
        name = self.splits[split]
        try:
            source = self._builder.as_data_source(split=name)
            for start in range(0, len(source), _RECORDS_AT_ONCE):
                indices = list(range(start, min(start + _RECORDS_AT_ONCE, len(source))))
                for index, record in zip(indices, source.__getitems__(indices), strict=True):
                    values = [_lookup(record, field) for field in fields.values()]
                    yield f"{self.path}, {name} record {index}", values
        except ImportError as error:
            raise _needs_package(f"reading {self.path}", error) from error
        except (OSError, RuntimeError) as error:
            raise UserError(f"{self.description.parent} cannot be read ({error})") from error

    def texts(self, split: str, fields: Mapping[str, str]) -> Iterator[list[str]]:
        """Each record's value of some fields of text."""
        for origin, values in self.rows(split, fields):
            yield [as_text(value, key, origin) for key, value in zip(fields, values, strict=True)]


def as_text(value: Any, key: str, origin: str) -> str:
    """The text of a field, which TFDS gives as bytes."""
    require(isinstance(value, bytes | str), f"{origin}: {key} names a field that is not one text")
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise UserError(f"{origin}: the field that {key} names is not UTF-8 text") from None


def _lookup(record: Any, field: str) -> Any:
    for name in field.split("/"):
        record = record[name]
    return record


def _builder(path: str) -> Any:
    from tensorflow_datasets.core import file_adapters, read_only_builder, registered

    name, folder = path.removeprefix(PREFIX), os.environ.get("TFDS_DATA_DIR")
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=folder)
    except registered.DatasetNotFoundError:
        return _prepare(path, folder)
    except ValueError as error:
        raise UserError(f"data.path={path}: {_first_line(error)}") from error
    require(
        builder.info.available_file_formats() & file_adapters.FileFormat.with_random_access(),
        f"data.path={path}: {builder.data_dir} holds TFRecord files, which only TensorFlow reads. "
        "Set TFDS_DATA_DIR to another folder, and it is prepared there as ArrayRecord",
    )
    return builder


def _prepare(path: str, folder: str | None) -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import naming, registered

    try:
        name, options = naming.parse_builder_name_kwargs(path.removeprefix(PREFIX))
        # `tfds.builder` would go to the network to list alternatives to an unknown name.
        kind: Any = registered.imported_builder_cls(name.name)
        builder = kind(**{"data_dir": folder, "file_format": "array_record", **options})
        logger.warning("Preparing %s in %s", path, builder.data_dir)
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    except registered.DatasetNotFoundError:
        raise UserError(
            f"data.path={path}: TFDS knows no such dataset, and none of that name is prepared in "
            f"{folder or '~/tensorflow_datasets'} (TFDS_DATA_DIR)"
        ) from None
    except ImportError as error:
        raise _needs_package(f"preparing {path}", error) from error
    except Exception as error:  # A builder is anyone's code, and downloads fail in many ways.
        raise UserError(f"data.path={path} cannot be prepared: {_first_line(error)}") from error
    return builder


def _needs_package(action: str, error: ImportError) -> UserError:
    cause: BaseException | None = error
    while cause is not None and not getattr(cause, "name", None):  # TFDS wraps import errors.
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return UserError(f"{action} needs a package that is not installed: {error}")
    module = str(getattr(cause, "name", "")).partition(".")[0]
    return UserError(f"{action} needs {module}: pip install {_PACKAGES.get(module, module)}")


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
