"""Reads images: MNIST's IDX files, a folder for each class, or TFDS."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from orthoattn.data.discovery import SPLIT_WORDS, find_files, plain_name
from orthoattn.data.examples.config import ExamplesConfig, ImagesConfig
from orthoattn.data.examples.dataset import hash_arrays
from orthoattn.data.examples.folders import read_folders, read_only_feature
from orthoattn.data.examples.labelled import Example, Inputs, Splits
from orthoattn.data.files import open_binary
from orthoattn.data.tfds import TfdsSource, is_tfds
from orthoattn.errors import UserError, import_extra, require

_EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_IDX_IMAGES = re.compile(r"(.*)images[-._]idx3[-._]ubyte")
_UNSIGNED_BYTES = b"\0\0\x08"


def read_images(
    path: str, images: ImagesConfig, config: ExamplesConfig, whole_as: str | None = None
) -> Splits:
    """Examples whose inputs are bytes shaped [size, size, channels]."""
    if is_tfds(path):
        config.report_unused(path, "label_from", "test_files")
        _, splits = read_only_feature(TfdsSource(path, whole_as), "Image", config)
    elif idx := [f for f in find_files(path)[1] if _IDX_IMAGES.fullmatch(plain_name(f.name))]:
        config.report_unused(path, "label_field", "label_from", "test_files")
        splits = _read_idx_splits(idx, whole_as)
    else:
        config.report_unused(path, "label_field")
        return read_folders(path, _EXTENSIONS, lambda f: _read_file(f, images), config, whole_as)
    return {
        split: [example._replace(input=_fit_array(example, images)) for example in examples]
        for split, examples in splits.items()
    }


def image_inputs(pixels: list[np.ndarray]) -> Inputs:
    """Batches hold floats from 0 to 1."""
    stacked = np.stack(pixels)
    return Inputs(lambda rows: {"inputs": stacked[rows] / np.float32(255)}, hash_arrays(stacked))


def _read_idx_splits(files: Sequence[epath.Path], whole_as: str | None) -> Splits:
    words = SPLIT_WORDS | {"t10k": "test"}
    named: dict[str, epath.Path] = {}
    for file in files:
        found = [words[w] for w in re.split(r"[\W_]", file.name.lower()) if w in words]
        split = (whole_as or "train") if len(files) == 1 else found[0] if found else "train"
        require(split not in named, f"{named.get(split)} and {file} are both the {split} split")
        named[split] = file
    needed = whole_as or "train"
    require(needed in named, f"data.path: {files[0].parent} has no {needed} images")
    return {split: _read_idx_pair(named[split]) for split in ([whole_as] if whole_as else named)}


def _read_idx_pair(file: epath.Path) -> list[Example]:
    pixels = _read_idx(file, dimensions=3)
    start = re.escape(_IDX_IMAGES.sub(r"\1", plain_name(file.name)))
    pattern = re.compile(f"{start}labels[-._]idx1[-._]ubyte")
    beside = sorted(f for f in file.parent.iterdir() if pattern.fullmatch(plain_name(f.name)))
    labels = list(map(str, _read_idx(beside[0], dimensions=1))) if beside else None
    require(
        labels is None or len(labels) == len(pixels),
        f"{file} has {len(pixels):,} images, but its file of labels has {len(labels or ()):,}",
    )
    return [
        Example(image[..., None], labels[index] if labels else None, f"{file}, image {index}")
        for index, image in enumerate(pixels)
    ]


def _read_idx(file: epath.Path, dimensions: int) -> np.ndarray:
    with open_binary(file) as stream:
        content = stream.read()
    start = 4 + 4 * dimensions
    require(
        len(content) >= start and content[:4] == _UNSIGNED_BYTES + bytes([dimensions]),
        f"{file}: not an IDX file of unsigned bytes in {dimensions} dimensions",
    )
    shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
    require(
        len(content) - start == math.prod(shape) > 0,
        f"{file}: the header promises {math.prod(shape):,} values, but {len(content) - start:,} "
        "follow",
    )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _pillow(module: str) -> Any:
    return import_extra(f"PIL.{module}", "tasks", "reading or resizing images")


def _fit_array(example: Example, config: ImagesConfig) -> np.ndarray:
    pixels = example.input
    require(pixels.dtype == np.uint8, f"{example.origin}: pixels must be bytes, not {pixels.dtype}")
    if pixels.shape == (config.size, config.size, config.channels):
        return pixels
    plain = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
    return _fit(_pillow("Image").fromarray(plain), config)


def _read_file(file: epath.Path, config: ImagesConfig) -> np.ndarray:
    images, operations = _pillow("Image"), _pillow("ImageOps")
    with open_binary(file) as stream:
        content = stream.read()
    try:
        # A camera stores a photo on its side, with a note of how to turn it.
        return _fit(operations.exif_transpose(images.open(io.BytesIO(content))), config)
    except images.UnidentifiedImageError:
        raise UserError(f"{file}: not an image, or a damaged one") from None
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise UserError(f"{file}: the image cannot be read ({error})") from error


def _fit(image: Any, config: ImagesConfig) -> np.ndarray:
    """Scales the shorter side to the size, and keeps the middle."""
    from PIL import Image, ImageOps

    if image.mode.startswith("I;16"):  # Pillow would clip these at 255 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    require(image.mode not in ("I", "F"), "pixels of 32 bits have no known range")
    if image.has_transparency_data:  # A drawing on nothing is seen on white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if config.channels == 1 else "RGB")
    shape = config.size, config.size
    return np.asarray(ImageOps.fit(image, shape)).reshape(*shape, config.channels)
