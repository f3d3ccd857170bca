"""The sections of a config that decide what is learned, from what, and by which network."""

import dataclasses

from orthoattn.data import DataConfig
from orthoattn.errors import require
from orthoattn.models import ModelConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: int = 200
    max_batches: int | None = 32
    stride: int | None = None
    sample_tokens: int = 0

    def __post_init__(self) -> None:
        for name, least in (("every", 0), ("max_batches", 1), ("stride", 1), ("sample_tokens", 0)):
            value = getattr(self, name)
            require(value is None or value >= least, f"eval.{name} must be at least {least}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What a task is built from."""

    task: str = "language_model"
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
