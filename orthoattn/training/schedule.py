"""The learning rate: a linear warm-up, a stable phase and a decay."""

from typing import Literal

import jax.numpy as jnp
import optax
from jaxtyping import Array

from orthoattn.errors import require
from orthoattn.settings import Settings


class DecaySettings(Settings, section="optimizer"):
    cooldown: float | None = None  # The last fraction of the steps; by default, all but warm-up.
    final_rate: float = 0.1

    def validate(self) -> None:
        require(
            self.cooldown is None or 0 < self.cooldown <= 1, "optimizer.cooldown must lie in (0, 1]"
        )
        require(0 <= self.final_rate <= 1, "optimizer.final_rate must lie in [0, 1]")


class Schedule(DecaySettings):
    warmup: float = 0.05
    warmup_steps: int | None = None  # In place of the fraction.
    decay: Literal["cosine", "linear", "constant"] = "cosine"

    def validate(self) -> None:
        require(0 <= self.warmup < 1, f"optimizer.warmup must lie in [0, 1), not {self.warmup}")
        require((self.warmup_steps or 0) >= 0, "optimizer.warmup_steps cannot be negative")

    def warmup_length(self, steps: int) -> int:
        return int(self.warmup * steps) if self.warmup_steps is None else self.warmup_steps

    def decay_start(self, steps: int) -> int:
        return max(self.warmup_length(steps), steps - round((self.cooldown or 1) * steps))

    def learning_rate(self, peak: float, steps: int, step: Array | int) -> Array:
        """The rate of the update that follows `step` earlier ones; the first is not zero."""
        warmup, first = self.warmup_length(steps), self.decay_start(steps)
        length = max(steps - first, 1)
        decay = {
            "cosine": optax.cosine_decay_schedule(peak, length, self.final_rate),
            "linear": optax.linear_schedule(peak, peak * self.final_rate, length),
            "constant": optax.constant_schedule(peak),
        }[self.decay]
        rising = peak * (step + 1) / max(warmup, 1)
        return jnp.where(step < warmup, rising, decay(jnp.maximum(step - first, 0)))
