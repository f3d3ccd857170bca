"""Sampling from a language model, one cached step a token."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from orthoattn.errors import require
from orthoattn.layers.weights import Variables

CACHES = ("cache", "folded")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """How to pick a token. Temperature 0 is greedy; top-k applies before top-p."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        require(
            0 <= self.temperature < math.inf,
            f"temperature must be zero or more, not {self.temperature}",
        )
        require(self.top_k is None or self.top_k > 0, f"top_k must be positive, not {self.top_k}")
        require(
            self.top_p is None or 0 < self.top_p <= 1, f"top_p must lie in (0, 1], not {self.top_p}"
        )

    def __call__(self, key: PRNGKeyArray, logits: Float[Array, "... vocab"]) -> Int[Array, "..."]:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = (logits - logits.max(-1, keepdims=True)) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, logits)
        vocab_size = logits.shape[-1]
        best, tokens = jax.lax.top_k(logits, min(self.top_k or vocab_size, vocab_size))
        if self.top_p is not None:
            chances = jax.nn.softmax(best)
            best = jnp.where(chances.cumsum(-1) - chances < self.top_p, best, -jnp.inf)
        rank = jax.random.categorical(key, best)
        return jnp.take_along_axis(tokens, rank[..., None], axis=-1)[..., 0]


def decode_step(
    model: nn.Module,
    variables: Variables,
    caches: Any,
    tokens: Array,
    cache_length: int,
    **inputs: Any,
) -> tuple[Float[Array, "batch vocab"], Any]:
    """Appends tokens to the caches (`{}` at first); gives the next logits and the new caches."""

    def last_logits(model: Any) -> Array:
        hidden = model.hidden(tokens, cache_length=cache_length, **inputs)[:, -1]
        table = model.output_table(hidden.dtype)
        return jnp.einsum("bw,vw->bv", hidden, table, preferred_element_type=jnp.float32)

    return model.apply({**variables, **caches}, method=last_logits, mutable=CACHES)


@functools.partial(jax.jit, static_argnames=("model", "count", "sampler"))
def extend(
    model: nn.Module,
    variables: Variables,
    prompt: Int[Array, "batch length"],
    key: PRNGKeyArray,
    *,
    count: int,
    sampler: Sampler,
) -> Int[Array, "batch count"]:
    """Samples the next `count` tokens of each row."""
    cache_length = prompt.shape[1] + count - 1
    keys = jax.random.split(key, count)

    def step(carry: tuple[Array, Any], key: PRNGKeyArray) -> tuple[tuple[Array, Any], Array]:
        logits, caches = carry
        token = sampler(key, logits)
        return decode_step(model, variables, caches, token[:, None], cache_length), token

    first = decode_step(model, variables, {}, prompt, cache_length)
    (logits, _), tokens = jax.lax.scan(step, first, keys[:-1])
    return jnp.vstack([tokens, sampler(keys[-1], logits)]).T


def continue_document(
    model: nn.Module,
    variables: Variables,
    prompt: Sequence[int],
    key: PRNGKeyArray,
    *,
    count: int,
    sampler: Sampler,
    window: int,
    stop: int,
) -> list[int]:
    """Samples up to `count` tokens, ending before the token `stop`.

    The model reads at most `window` tokens. When that is full, it starts again from the last half.
    """
    sampled: list[int] = []
    context = list(prompt)[-window:]
    while len(sampled) < count and stop not in sampled:
        room = min(window + 1 - len(context), count - len(sampled))
        round_key = jax.random.fold_in(key, len(sampled))
        new = extend(model, variables, np.array([context]), round_key, count=room, sampler=sampler)
        sampled += new[0].tolist()
        context = [*prompt, *sampled][-math.ceil(window / 2) :]
    return sampled[: sampled.index(stop)] if stop in sampled else sampled
