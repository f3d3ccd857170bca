"""The sections of a config that decide what is learned, from what, and by which network."""

import dataclasses
from typing import Literal

from orthoattn.data import DataConfig
from orthoattn.data.examples.config import AudioConfig, ExamplesConfig, ImagesConfig
from orthoattn.data.examples.glue import GlueConfig
from orthoattn.errors import require, require_positive
from orthoattn.models import ModelConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: int = 200
    max_batches: int | None = 32
    stride: int | None = None
    sample_tokens: int = 0
    beams: int = 4
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, least in (("every", 0), ("max_batches", 1), ("stride", 1), ("sample_tokens", 0)):
            value = getattr(self, name)
            require(value is None or value >= least, f"eval.{name} must be at least {least}")
        require_positive("eval", self, "beams")
        require(self.length_penalty >= 0, "eval.length_penalty cannot be negative")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslationConfig:
    """The languages are the endings of the files' names, or the fields of a TFDS dataset."""

    source: str = "en"
    target: str = "de"
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        require(self.source and self.target, "translation.source and .target cannot be empty")
        require(
            self.source.lower() != self.target.lower(),
            f"translation.target must differ from translation.source, but both are {self.source}",
        )
        require(0 <= self.label_smoothing < 1, "translation.label_smoothing must lie in [0, 1)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskingConfig:
    rate: float = 0.15

    def __post_init__(self) -> None:
        require(0.01 <= self.rate < 1, f"masking.rate must lie in [0.01, 1), not {self.rate}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeConfig:
    """The synthetic tasks. `examples` is the size of the train split."""

    examples: int = 16_384
    symbols: int = 32
    function: Literal["sine", "sinc", "product", "random"] = "sine"

    def __post_init__(self) -> None:
        require(self.examples >= 16, f"probe.examples must be at least 16, not {self.examples}")
        require(self.symbols >= 2, f"probe.symbols must be at least 2, not {self.symbols}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What a task is built from."""

    task: str = "language_model"
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    translation: TranslationConfig = dataclasses.field(default_factory=TranslationConfig)
    examples: ExamplesConfig = dataclasses.field(default_factory=ExamplesConfig)
    glue: GlueConfig = dataclasses.field(default_factory=GlueConfig)
    images: ImagesConfig = dataclasses.field(default_factory=ImagesConfig)
    audio: AudioConfig = dataclasses.field(default_factory=AudioConfig)
    masking: MaskingConfig = dataclasses.field(default_factory=MaskingConfig)
    probe: ProbeConfig = dataclasses.field(default_factory=ProbeConfig)
