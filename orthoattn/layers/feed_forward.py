"""The feed-forward layer and its activations: `model.activation`."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from orthoattn.errors import require
from orthoattn.layers.context import Context
from orthoattn.layers.positions import Hidden
from orthoattn.layers.weights import Linear
from orthoattn.registry import Table
from orthoattn.sharding import constrain

# An activation asks for as many projections of the input as it needs, each by a name.
Project = Callable[[str], Array]


def gelu(project: Project) -> Array:
    return jax.nn.gelu(project("up"))


def relu(project: Project) -> Array:
    return jax.nn.relu(project("up"))


def squared_relu(project: Project) -> Array:
    return _squared_relu(project("up"))


@jax.custom_jvp
def _squared_relu(x: Array) -> Array:
    return jax.nn.relu(x) ** 2


# Autodiff would also keep a mask of where x is positive, which the slope already implies.
_squared_relu.defjvps(lambda dx, _, x: dx * 2 * jax.nn.relu(x))


def swiglu(project: Project) -> Array:
    return jax.nn.silu(project("gate")) * project("up")


ACTIVATIONS: Table[Callable[[Project], Array]] = Table(
    "model.activation", {"gelu": gelu, "relu": relu, "squared_relu": squared_relu, "swiglu": swiglu}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeedForwardConfig:
    mlp_dim: int
    activation: str = "squared_relu"
    num_experts: int = 1
    experts_per_token: int = 1
    balance_weight: float = 0.0
    use_bias: bool = False
    output_gain: float = 1.0

    def __post_init__(self) -> None:
        ACTIVATIONS[self.activation]
        require(
            self.num_experts == 1 or not self.use_bias, "model.use_bias needs model.num_experts=1"
        )
        require(
            self.num_experts == 1 or self.experts_per_token <= self.num_experts,
            f"model.experts_per_token={self.experts_per_token} "
            f"exceeds model.num_experts={self.num_experts}",
        )

    @property
    def projections(self) -> list[str]:
        """The names of the projections that the activation asks for."""
        names = []

        def note(name: str) -> Array:
            names.append(name)
            return jnp.zeros(())

        jax.eval_shape(lambda: ACTIVATIONS[self.activation](note))
        return names


class FeedForward(nn.Module):
    config: FeedForwardConfig

    @nn.compact
    def __call__(self, x: Hidden, context: Context) -> Hidden:
        config = self.config

        def project(name: str) -> Array:
            wide = Linear(config.mlp_dim, ("embed", "mlp"), use_bias=config.use_bias, name=name)(x)
            return constrain(wide, "batch", "length", "mlp")

        down = Linear(
            x.shape[-1], ("mlp", "embed"), config.output_gain, config.use_bias, name="down"
        )
        return down(ACTIVATIONS[config.activation](project))
