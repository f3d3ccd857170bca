"""The largest attention logit, whose growth is an early sign of instability."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from orthoattn import sharding
from orthoattn.errors import require
from orthoattn.layers.recording import COLLECTION, MAX_LOGIT
from orthoattn.layers.weights import Variables
from orthoattn.training.layout import Layout
from orthoattn.training.step import Batch

_TOKENS_A_DEVICE = 2048


def largest_of(sown: Mapping[str, Any]) -> jax.Array:
    """Over all the layers, from what a pass with `mutable=COLLECTION` has sown."""
    found = [x for path, x in flatten_dict(sown).items() if path[-1].endswith(MAX_LOGIT)]
    require(found, "log.attention_logits needs a model with dot-product attention in a kernel")
    return jnp.max(jnp.array(jax.tree.leaves(found)))


def monitor(layout: Layout, local_batch: Batch, tokens_per_row: int) -> Any:
    """A function of the variables. No kernel holds the logits, so it makes a pass of its own.

    That pass needs memory quadratic in the length, and so reads only some rows of the batch.
    """
    rows = len(layout.batch["weights"])
    own = rows // sharding.batch_ways(layout.mesh)
    stride = own // math.gcd(own, 2 ** int(math.log2(max(_TOKENS_A_DEVICE / tokens_per_row, 1))))
    batch = layout.place(local_batch)

    @jax.jit(out_shardings=layout.replicated)
    def largest(variables: Variables, batch: Batch) -> jax.Array:
        some = {name: x[::stride] for name, x in batch.items()}
        _, sown = layout.model.apply(variables, some, method=layout.loss, mutable=COLLECTION)
        return largest_of(sown)

    def measure(variables: Variables) -> dict[str, jax.Array]:
        with layout.in_force():
            return {"max_attention_logit": largest(variables, batch)}

    return measure
