"""Everything that a step reads and writes, and how weights move from frozen to trained."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Int

from orthoattn.layers.weights import Variables

Path = tuple[str, ...]
Tree = dict[str, Any]


class TrainState(struct.PyTreeNode):
    """`mu` and `nu` are Adam's moments. They mirror `params`; `frozen` has none."""

    step: Int[Array, ""]
    diverged_at: Int[Array, ""]  # The first step with a non-finite loss or gradient, or 0.
    params: Tree
    frozen: Tree
    mu: Tree
    nu: Tree

    @classmethod
    def start(cls, variables: Variables) -> "TrainState":
        params, zero = variables.get("params", {}), jnp.zeros((), jnp.int32)
        moments = jax.tree.map(jnp.zeros_like, params)
        return cls(zero, zero, params, variables.get("frozen", {}), moments, moments)

    @property
    def variables(self) -> Variables:
        return {"params": self.params, "frozen": self.frozen}

    def unfreeze(self, paths: Collection[Path], zeros_like: Callable[[Any], Any]) -> "TrainState":
        """Moves frozen weights to `params`, with fresh moments. All else stays as it is."""
        frozen = flatten_dict(self.frozen)
        moved = {path: frozen.pop(path) for path in paths if path in frozen}

        def joined(tree: Tree, make: Callable[[Any], Any]) -> Tree:
            return unflatten_dict(flatten_dict(tree) | {p: make(x) for p, x in moved.items()})

        return self.replace(
            params=joined(self.params, lambda x: x),
            frozen=unflatten_dict(frozen),
            mu=joined(self.mu, zeros_like),
            nu=joined(self.nu, zeros_like),
        )


def layer_of(path: Path) -> int | None:
    """The index of the block that holds a weight."""
    names = [name for name in path if name.startswith("layer_")]
    return int(names[0].removeprefix("layer_")) if names else None


def is_qk(path: Path) -> bool:
    return path[-2:-1] in (("query",), ("key",))


def count(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
