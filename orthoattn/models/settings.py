"""What every network declares, and the settings that several of them share."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from orthoattn import sharding
from orthoattn.errors import require, require_positive
from orthoattn.layers.attention_config import ATTENTIONS, WindowSettings
from orthoattn.layers.block import BlockConfig, BlockSettings
from orthoattn.layers.dropout import DropoutSettings
from orthoattn.layers.recipes import RecipeSettings
from orthoattn.layers.scanning import ScanSettings
from orthoattn.layers.signatures import SignatureSettings
from orthoattn.settings import Parts, field_names, parts_of


class _KeysRead:
    def __get__(self, instance: Any, network: Any) -> tuple[str, ...]:
        return field_names(*network.reads)


class Network:
    """A Flax module that `model.network` can name. It also has a classmethod `from_config`."""

    reads: ClassVar[Parts] = ()
    keys: ClassVar[Any] = _KeysRead()  # The names of those settings, unless a subclass lists them.

    @classmethod
    def check(cls, config: Any) -> None:
        """Raises `UserError` for settings that make no sense in this network."""


class DepthSettings(DropoutSettings):
    num_layers: int = 4
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    def validate(self) -> None:
        require_positive("model", self, "num_layers")

    def compute_dtype(self, x: jax.Array) -> Any:
        """The dtype to compute in, on the device that will process `x`."""
        if self.dtype == "auto":
            return jnp.float32 if sharding.device_kind(x) == "cpu" else jnp.bfloat16
        return jnp.dtype(self.dtype)


class StackSettings(ScanSettings, SignatureSettings, RecipeSettings, BlockSettings, DepthSettings):
    frozen_layers: tuple[int, ...] = ()
    stack_norm: Literal["output", "input"] = "output"

    def validate(self) -> None:
        for name, noun in (("qk", "kinds"), ("window", "windows")):
            if isinstance(values := getattr(self, name), tuple | list):
                require(
                    len(values) == self.num_layers,
                    f"model.{name} lists {len(values)} {noun}, "
                    f"but model.num_layers is {self.num_layers}",
                )
        require(
            all(0 <= i < self.num_layers for i in self.frozen_layers),
            f"model.frozen_layers must lie between 0 and {self.num_layers - 1}",
        )

    def blocks(self, *, causal: bool, training: bool = False) -> tuple[BlockConfig, ...]:
        """The settings of each layer. Training, like an encoder, has no cache to round."""
        unrounded: dict[str, Any] = {"cache_bits": None} if training or not causal else {}
        windowed = WindowSettings in parts_of(ATTENTIONS[self.attention])

        def of_layer(value: Any, i: int) -> Any:
            return value[i] if isinstance(value, tuple | list) else value

        return tuple(
            self.derive(
                BlockConfig,
                causal=causal,
                qk=of_layer(self.qk, i),
                window=of_layer(self.window, i) if windowed else None,
                frozen=i in self.frozen_layers,
                extras=self.extras.of_layer(i),
                # Keeps the residual stream's initial size independent of the depth.
                output_gain=(2 * self.num_layers) ** -0.5 if self.skips else 1.0,
                **unrounded,
            )
            for i in range(self.num_layers)
        )
