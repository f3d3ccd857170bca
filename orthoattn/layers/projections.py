"""The maps from a layer's input to its queries and keys: `model.qk`."""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from orthoattn.errors import require
from orthoattn.kernels.cpu import matmul
from orthoattn.layers.attention_config import AttentionConfig
from orthoattn.layers.weights import weight
from orthoattn.maths import orthogonal

_MATRIX_UNIT = 128  # The side of a TPU's matrix unit: smaller factors would leave it part empty.


class Projection(nn.Module):
    """A linear map from the model's width to `num_heads` heads, side by side."""

    config: AttentionConfig
    num_heads: int

    freeze_weights: ClassVar[bool] = True
    is_orthogonal: ClassVar[bool] = True
    is_dense: ClassVar[bool] = False  # One matrix, "kernel", which unfreezing can train.

    @property
    def features(self) -> int:
        return self.num_heads * self.config.head_size

    @classmethod
    def check(cls, config: AttentionConfig) -> None:
        """Raises `UserError` for settings that make no sense with this kind."""
        require(
            cls.is_dense or config.qk_sampling != "independent",
            f"model.qk_sampling=independent needs a dense kind, not model.qk={config.qk}",
        )

    @classmethod
    def flops(cls, width: int, features: int) -> int:
        """The FLOPs of the matrix products that project one token."""
        return 2 * width * features

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... features"]:
        raise NotImplementedError


class Orthogonal(Projection):
    """A frozen Haar-random matrix. Heads are its column slices, or are sampled one by one."""

    is_dense = True

    def sample(self, key: PRNGKeyArray, rows: int, columns: int) -> Float[Array, "rows columns"]:
        return orthogonal.haar(key, rows, columns)

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... features"]:
        width = x.shape[-1]

        def init(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
            if self.config.qk_sampling != "independent":
                return self.sample(key, width, width)[:, : self.features]
            keys = jax.random.split(key, self.num_heads)
            return jnp.hstack([self.sample(key, width, self.config.head_size) for key in keys])

        shape = width, self.features
        return matmul(x, weight(self, "kernel", init, shape, ("embed", "heads"), dtype=x.dtype))


class Learned(Orthogonal):
    """The same start as `Orthogonal`, trained."""

    freeze_weights = False
    is_orthogonal = False


class Frozen(Orthogonal):
    """Whatever matrix `init.run` brings, frozen as it is; without one, the same as `Orthogonal`."""

    is_orthogonal = False


class Gaussian(Orthogonal):
    """Frozen N(0, 1/width): the draw that `Orthogonal` orthogonalises."""

    is_orthogonal = False

    def sample(self, key: PRNGKeyArray, rows: int, columns: int) -> Float[Array, "rows columns"]:
        return orthogonal.gaussian(key, rows, columns)


class SmallGaussian(Gaussian):
    """Frozen N(0, 0.02²), the usual start of a trained matrix. It also flattens the softmax."""

    def sample(self, key: PRNGKeyArray, rows: int, columns: int) -> Float[Array, "rows columns"]:
        return super().sample(key, rows, columns) * 0.02 * rows**0.5


def _signs(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return jax.random.rademacher(key, shape, jnp.float32)


def _orders(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    identity = jnp.broadcast_to(jnp.arange(shape[-1], dtype=jnp.int32), shape)
    return jax.random.permutation(key, identity, axis=-1, independent=True)


class Permutation(Projection):
    """Random signs, then a random permutation."""

    @classmethod
    def flops(cls, width: int, features: int) -> int:
        return 0

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... features"]:
        signs = weight(self, "signs", _signs, x.shape[-1:], dtype=x.dtype)
        order = weight(self, "order", _orders, x.shape[-1:])
        return orthogonal.permute(x * signs, order)[..., : self.features]


class Hadamard(Projection):
    """Rounds of random signs, a block Hadamard transform and a random permutation."""

    rounds: ClassVar[int] = 2

    @classmethod
    def check(cls, config: AttentionConfig) -> None:
        super().check(config)
        require(config.d_model % 2 == 0, "model.qk=hadamard needs an even model.d_model")

    @classmethod
    def flops(cls, width: int, features: int) -> int:
        return cls.rounds * 2 * width * math.gcd(width, _MATRIX_UNIT)

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... features"]:
        shape = self.rounds, x.shape[-1]
        signs = weight(self, "signs", _signs, shape, dtype=x.dtype)
        orders = weight(self, "order", _orders, shape)
        block = math.gcd(x.shape[-1], _MATRIX_UNIT)
        transform = jnp.asarray(orthogonal.hadamard(block), x.dtype)
        for sign, order in zip(signs, orders, strict=True):
            # Signs come first, or Q and K would share their subspaces.
            blocks = (x * sign).reshape(*x.shape[:-1], -1, block)
            x = orthogonal.permute((blocks @ transform).reshape(x.shape), order)
        return x[..., : self.features]


class Kronecker(Projection):
    """`x (A ⊗ B)` for Haar-random A and B, computed as `Aᵀ X B` with `x` reshaped to X."""

    @staticmethod
    def factors(width: int) -> tuple[int, int]:
        right = max(
            n for n in range(1, _MATRIX_UNIT + 1) if width % n == 0 and (n < width or n == 1)
        )
        return width // right, right

    @classmethod
    def check(cls, config: AttentionConfig) -> None:
        super().check(config)
        require(
            cls.factors(config.d_model)[1] > 1,
            f"model.qk=kronecker cannot factor model.d_model={config.d_model}",
        )

    @classmethod
    def flops(cls, width: int, features: int) -> int:
        return 2 * width * sum(cls.factors(width))

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... features"]:
        def factor(name: str, n: int) -> Array:
            return weight(
                self, name, lambda key, _: orthogonal.haar(key, n, n), (n, n), dtype=x.dtype
            )

        rows, columns = self.factors(x.shape[-1])
        matrix = x.reshape(*x.shape[:-1], rows, columns) @ factor("right", columns)
        matrix = jnp.einsum("...ij,ik->...kj", matrix, factor("left", rows))
        return matrix.reshape(x.shape)[..., : self.features]
