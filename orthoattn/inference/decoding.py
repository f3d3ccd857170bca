"""The decoding loop: rows of any lengths share a cache, and a few compiled programs serve all.

Rows are padded in front, so that they all end at the cache's one write index. The batch, the
prompt and the room after it are rounded up to powers of two, and every other size is traced.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import psutil
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from orthoattn import sharding
from orthoattn.config.variants import ATTENTIONS, BLOCKS, NETWORKS, POSITIONS
from orthoattn.inference.packing import round_up
from orthoattn.inference.sampling import decode_step
from orthoattn.kernels import bfloat16
from orthoattn.kernels.thin import tile
from orthoattn.layers.context import LongestRow
from orthoattn.layers.weights import Variables
from orthoattn.models.network import compute_dtype

_BURST = 64  # The most steps that the device takes before the host looks.
_SHORTEST_PROMPT, _LEAST_ROOM = 32, 128  # Below these, a program costs more than it saves.

Pick = Callable[[PRNGKeyArray, Float[Array, "vocab"]], Int[Array, ""]]


class Row:
    """One sample: up to `count` tokens after the prompt, ending before any token of `ends`.

    The model reads at most `window` tokens. When that is full, it starts again from the last half.
    `first` is a mask over the vocabulary of what may be sampled first.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        key: PRNGKeyArray,
        *,
        count: int,
        window: int,
        ends: Sequence[int],
        first: np.ndarray | None = None,
    ) -> None:
        self.prompt, self.key, self.first = list(prompt), key, first
        self.count, self.window, self.ends = count, window, ends
        self.sampled: list[int] = []
        self.ended = count <= 0
        self.draws = np.zeros((0, 2), np.uint32)  # A random key for each token that has room.

    def start_window(self) -> list[int]:
        """Gives the tokens to read, and sets the draws, whose order is what a seed means."""
        key, first_key = (self.key, None) if self.first is None else jax.random.split(self.key)
        done = len(self.sampled) - (first_key is not None)
        kept = self.window if done <= 0 else math.ceil(self.window / 2)
        context = (self.prompt + self.sampled)[-kept:]
        enough = min(max(round_up(self.count), _LEAST_ROOM), self.window)
        keys = jax.random.split(jax.random.fold_in(key, max(done, 0)), enough)
        draws = np.asarray(jax.random.key_data(keys))
        if first_key is not None and not self.sampled:
            draws = np.vstack([jax.random.key_data(first_key), draws])
        self.draws = draws[: min(self.window + 1 - len(context), self.count - len(self.sampled))]
        return context

    @property
    def has_room(self) -> bool:
        return len(self.draws) > 0 and not self.ended

    def append(self, tokens: list[int]) -> None:
        length = next((i for i, token in enumerate(tokens) if token in self.ends), len(tokens))
        self.sampled += tokens[:length]
        self.draws = self.draws[length:]
        self.ended = length < len(tokens) or len(self.sampled) == self.count


def decode(
    model: Any,
    variables: Variables,
    rows: Sequence[Row],
    pick: Pick,
    *,
    vocab_size: int | None = None,
    every: int = _BURST,
    inputs: Mapping[str, Array | np.ndarray] | None = None,
) -> Iterator[None]:
    """Samples until all rows have ended. They share a `window` and their `ends`.

    It yields after at most `every` tokens, when the caller may read the rows, or end some.

    Args:
      model: A `Decoder`.
      variables: Its weights.
      rows: What to continue. Each gets the tokens that it would get alone.
      pick: Chooses a token from one row's logits. It must be hashable.
      vocab_size: Only ids below it are sampled.
      every: The most steps between yields.
      inputs: Further arguments of `model.hidden`, each with an entry for every row.
    """
    vocab_size, padded = vocab_size or model.vocab_size, ignores_padding(model)
    tiled = functools.lru_cache(maxsize=1)(functools.partial(_with_tiles, model, variables))
    # A row whose window is full waits for the others, so that they all read their halves at once.
    while waiting := [i for i, row in enumerate(rows) if not row.ended]:
        chosen = waiting if padded else waiting[:1]
        slots = np.resize(chosen, round_up(len(chosen)))
        given = {name: np.asarray(x)[slots] for name, x in (inputs or {}).items()}
        live = dict(enumerate(rows[i] for i in chosen))
        size, logits, caches = _read(model, variables, list(live.values()), given, padded=padded)
        first = np.ones((len(slots), vocab_size), bool)
        for i, row in live.items():
            if row.first is not None and not row.sampled:
                first[i] = row.first
        tokens = _pick_first(pick, _draws(live, len(slots), 1)[0], logits, first)
        count, ends = 1, np.array(live[0].ends, np.int32)
        while True:
            new = np.asarray(tokens)[:, :count]
            for i, row in live.items():
                row.append(new[i].tolist())
            yield
            if not (live := {i: row for i, row in live.items() if row.has_room}):
                break
            count = min(every, _BURST, *(len(row.draws) for row in live.values()))
            ended = np.array([i not in live for i in range(len(slots))])
            state = count, new[:, -1], ended, _draws(live, len(slots), count), ends, given
            weights = tiled(len(slots))
            tokens, caches = _steps(model, size, pick, vocab_size, weights, caches, *state)


def ignores_padding(model: Any) -> bool:
    """A plugin that mixes tokens may not. Unless it says so, it gets each row alone, unpadded."""
    config = model.config
    parts = (
        type(model),
        ATTENTIONS[config.attention],
        POSITIONS[config.position],
        BLOCKS[config.block],
    )
    built_in = [
        x
        for table in (NETWORKS, ATTENTIONS, POSITIONS, BLOCKS)
        for name, x in table.items()
        if name not in table.plugins
    ]
    return all(part in built_in or getattr(part, "ignores_padding", False) for part in parts)


def _with_tiles(model: Any, variables: Variables, batch: int) -> Variables:
    """Adds the large matrices as a CPU's steps read them fastest, in the collection "tiles"."""
    table = model.apply(variables, method="output_table")
    if sharding.device_kind(table) != "cpu":
        return variables
    dtype = compute_dtype(model.config, table)
    # Copies in bfloat16 take half as much again as the weights.
    compact = psutil.virtual_memory().available > sum(x.nbytes for x in jax.tree.leaves(variables))
    arrange = functools.partial(tile, rows=batch, dtype=dtype, compact=compact)
    tiles = {("output_table",): arrange(table, transposed=True)}
    for (_, *path), matrix in flatten_dict(variables).items():
        if path[-1] == "kernel" and matrix.ndim == 2:
            tiles[*path] = arrange(matrix)
    return {**variables, "tiles": unflatten_dict({k: v for k, v in tiles.items() if v})}


def _read(
    model: nn.Module, variables: Variables, rows: list[Row], inputs: Any, *, padded: bool
) -> tuple[int, Array, Any]:
    """Starts the rows' next windows; gives the cache's length, the next logits and the caches."""
    window, contexts = rows[0].window, [row.start_window() for row in rows]
    longest = max(map(len, contexts))
    length = min(max(round_up(longest), _SHORTEST_PROMPT), window) if padded else longest
    tokens, segment_ids = np.zeros((2, round_up(len(rows)), length), np.int32)
    for i, context in enumerate(contexts):
        tokens[i, -len(context) :], segment_ids[i, -len(context) :] = context, 1
    room = min(max(_LEAST_ROOM, *(round_up(row.count) for row in rows)), window)
    size = max(length, room) + room if padded else min(round_up(length + room), window)
    inputs = {**inputs, "segment_ids": segment_ids} if padded else inputs
    empty = {"cache": {"longest_row": LongestRow(min(size, window))}}
    logits, caches = _prefill(model, variables, empty, tokens, size, **inputs)
    return size, logits, caches


def _draws(rows: dict[int, Row], batch: int, count: int) -> np.ndarray:
    draws = np.zeros((_BURST, batch, 2), np.uint32)
    for i, row in rows.items():
        draws[:count, i] = row.draws[:count]
    return draws


def _pick_each(pick: Pick, draws: Array, logits: Array) -> Int[Array, "batch"]:
    return jax.vmap(pick)(jax.random.wrap_key_data(draws), logits).astype(jnp.int32)


def _step(
    model: nn.Module, variables: Variables, caches: Any, tokens: Array, size: int, **inputs: Array
) -> tuple[Float[Array, "batch vocab"], Any]:
    with bfloat16.for_storage():
        return decode_step(model, variables, caches, tokens, size, **inputs)


_prefill = jax.jit(_step, static_argnums=(0, 4))


@functools.partial(jax.jit, static_argnums=0)
def _pick_first(pick: Pick, draws: Any, logits: Array, allowed: Any) -> Int[Array, "batch 1"]:
    logits = jnp.where(allowed, logits[:, : allowed.shape[1]], -jnp.inf)
    return _pick_each(pick, draws, logits)[:, None]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnames="caches")
def _steps(
    model: nn.Module,
    size: int,
    pick: Pick,
    vocab_size: int,
    variables: Variables,
    caches: Any,
    count: int,
    last: Int[Array, "batch"],
    ended: Bool[Array, "batch"],
    draws: UInt32[Array, "burst batch 2"],
    ends: Int[Array, "ends"],
    inputs: Any,
) -> tuple[Int[Array, "batch burst"], Any]:
    """Takes `count` steps, or fewer if every row ends."""

    def step(carry: Any) -> Any:
        i, token, ended, sampled, caches = carry
        logits, caches = _step(model, variables, caches, token[:, None], size, **inputs)
        token = _pick_each(pick, draws[i], logits[:, :vocab_size])
        return i + 1, token, ended | jnp.isin(token, ends), sampled.at[:, i].set(token), caches

    start = 0, last, ended, jnp.zeros((len(last), _BURST), jnp.int32), caches
    return jax.lax.while_loop(lambda c: (c[0] < count) & ~c[2].all(), step, start)[3:]
