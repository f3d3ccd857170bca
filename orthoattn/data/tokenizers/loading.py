"""Loads a tokenizer from a folder that we saved, or from another tool's file."""

from etils import epath

from orthoattn.data.files import as_path, exists, open_binary, read_versioned
from orthoattn.data.tokenizers.base import DESCRIPTION, FOLDER, FORMAT_VERSION, Tokenizer
from orthoattn.data.tokenizers.bpe import Bpe
from orthoattn.data.tokenizers.plain import Bytes, Words
from orthoattn.data.tokenizers.pretrained import HuggingFace, SentencePiece
from orthoattn.errors import UserError, require

_CLASSES: tuple[type[Tokenizer], ...] = (Bytes, Words, Bpe, SentencePiece, HuggingFace)
_KINDS = {cls.kind: cls for cls in _CLASSES}


def load_tokenizer(folder_or_file: epath.PathLike) -> Tokenizer:
    """Loads what `Tokenizer.save` wrote, a SentencePiece model or a `tokenizer.json`."""
    path = as_path(folder_or_file)
    require(exists(path), f"no tokenizer at {path}: it does not exist")
    if not path.is_dir():
        if path.name == Bpe.model_file and (path.parent / DESCRIPTION).exists():
            return _load_saved(path.parent)
        return _load(HuggingFace if path.suffix.lower() == ".json" else SentencePiece, path)
    for folder in (path / FOLDER, path):
        if (folder / DESCRIPTION).exists():
            return _load_saved(folder)
    for name in ("tokenizer.json", "tokenizer.model"):
        if (path / name).exists():
            return load_tokenizer(path / name)
    raise UserError(
        f"no tokenizer in {path}: it has no {FOLDER}/{DESCRIPTION}, tokenizer.json or "
        "tokenizer.model"
    )


def _load_saved(folder: epath.Path) -> Tokenizer:
    description = read_versioned(folder / DESCRIPTION, FORMAT_VERSION)
    kind = description.get("kind")
    require(kind in _KINDS, f"{folder / DESCRIPTION}: unknown kind of tokenizer {kind!r}")
    cls = _KINDS[str(kind)]
    tokenizer = _load(cls, folder / cls.model_file) if cls.model_file else cls()
    require(
        tokenizer.fingerprint == description.get("fingerprint"),
        f"the tokenizer in {folder} is damaged, or was edited after it was saved",
    )
    return tokenizer


def _load(cls: type[Tokenizer], path: epath.Path) -> Tokenizer:
    with open_binary(path) as file:
        model = file.read()
    require(model, f"{path}: the file is empty")
    try:
        return cls(model)
    except UserError:
        raise
    except Exception as error:  # The libraries raise anything from Exception itself downwards.
        raise UserError(f"{path} is not a {cls.kind} tokenizer ({error})") from error
