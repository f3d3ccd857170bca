"""The `train.*`, `optimizer.*`, `penalty.*` and `unfreeze.*` keys."""

import dataclasses
from typing import Literal

from orthoattn.errors import require, require_positive
from orthoattn.maths.penalties import PENALTIES


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int = 1000
    batch_size: int = 16
    seed: int = 0
    learning_rate: float = 3e-3
    accumulation: int = 1
    qk_draws: int = 1
    log_every: int = 10

    def __post_init__(self) -> None:
        require_positive("train", self, "steps", "batch_size", "learning_rate", "log_every")
        require_positive("train", self, "accumulation", "qk_draws")
        require(0 <= self.seed < 2**32, f"train.seed must lie in [0, 2**32), not {self.seed}")
        require(self.steps < 2**31, f"train.steps must be below 2**31, not {self.steps}")
        require(
            self.batch_size % self.accumulation == 0,
            f"train.accumulation={self.accumulation} must divide "
            f"train.batch_size={self.batch_size}",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """AdamW, with a linear warm-up over a fraction of the steps and then a decay."""

    warmup: float = 0.05
    decay: Literal["cosine", "linear"] = "cosine"
    final_rate: float = 0.1
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    clip_norm: float | None = 1.0

    def __post_init__(self) -> None:
        for name in ("warmup", "beta1", "beta2"):
            value = getattr(self, name)
            require(0 <= value < 1, f"optimizer.{name} must lie in [0, 1), not {value}")
        require(0 <= self.final_rate <= 1, "optimizer.final_rate must lie in [0, 1]")
        require(self.weight_decay >= 0, "optimizer.weight_decay cannot be negative")
        require_positive("optimizer", self, "clip_norm")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PenaltyConfig:
    """Several weights are spread evenly over the run, and joined by straight lines."""

    kind: str | None = None
    weight: float | tuple[float, ...] = 0.01
    matrices: Literal["qk", "all"] = "qk"

    def __post_init__(self) -> None:
        require(self.weights and min(self.weights) >= 0, "penalty.weight must be zero or more")
        if self.kind is None:
            changed = (self.weight, self.matrices) != (PenaltyConfig.weight, PenaltyConfig.matrices)
            require(not changed, "penalty.weight and penalty.matrices need penalty.kind")
        else:
            PENALTIES[self.kind]

    @property
    def weights(self) -> tuple[float, ...]:
        return self.weight if isinstance(self.weight, tuple) else (self.weight,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnfreezeConfig:
    """Layer i's Q and K matrices start to train after `step + i * every` steps."""

    step: int | None = None
    every: int = 0

    def __post_init__(self) -> None:
        require((self.step or 0) >= 0, "unfreeze.step cannot be negative")
        require(self.every >= 0, "unfreeze.every cannot be negative")
        require(self.step is not None or not self.every, "unfreeze.every needs unfreeze.step")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """All the sections that decide what a training step does."""

    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    penalty: PenaltyConfig = dataclasses.field(default_factory=PenaltyConfig)
    unfreeze: UnfreezeConfig = dataclasses.field(default_factory=UnfreezeConfig)
