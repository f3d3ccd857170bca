"""The settings under `examples`, `images` and `audio`."""

import dataclasses
import logging
from typing import Literal

from orthoattn.errors import require, require_positive

logger = logging.getLogger(__name__)

Quoting = Literal["auto", "csv", "none"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExamplesConfig:
    """Where labelled examples have their labels, and which of them are for testing."""

    label_field: str = "label"
    pair_field: str | None = None
    regression: bool = False
    quoting: Quoting = "auto"
    label_from: Literal["folder", "name"] = "folder"
    test_files: str | None = None
    test_fraction: float = 0.0

    def __post_init__(self) -> None:
        for name in ("label_field", "pair_field", "test_files"):
            require(getattr(self, name) != "", f"examples.{name} is empty")
        require(0 <= self.test_fraction < 1, "examples.test_fraction must lie in [0, 1)")

    def report_unused(self, path: str, *names: str) -> None:
        """Warns of those of the named settings that are set, as this path has no use for them."""
        for name in names:
            if getattr(self, name) != getattr(ExamplesConfig, name):
                logger.warning("examples.%s has no effect on %s", name, path)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImagesConfig:
    """The square that images are brought to, and how training varies them."""

    size: int = 32
    channels: int = 3
    shift: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        require_positive("images", self, "size")
        require(self.channels in (1, 3), f"images.channels must be 1 or 3, not {self.channels}")
        require(0 <= self.shift < self.size, "images.shift must lie in [0, images.size)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AudioConfig:
    """The rate that sound is brought to, and the bands of its frames."""

    sample_rate: int = 16_000
    mels: int = 40

    def __post_init__(self) -> None:
        require_positive("audio", self, "mels")
        require(
            1000 <= self.sample_rate <= 192_000,
            f"audio.sample_rate must lie between 1000 and 192000 Hz, not {self.sample_rate}",
        )
