"""A stack of blocks. Scanning and rematerialising change how it runs, never what it stores."""

import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from orthoattn.layers.attention_config import POSITIONS
from orthoattn.layers.block import Block, BlockConfig, dropout
from orthoattn.layers.context import Context
from orthoattn.layers.cross_attention import Memory
from orthoattn.layers.norms import Norm
from orthoattn.layers.positions import Hidden
from orthoattn.layers.signatures import SignatureLoss
from orthoattn.sharding import constrain

REPORTS = ("losses", "statistics")  # Collections in which layers leave one value a row.


class Stack(nn.Module):
    """Input positions, the blocks `layer_0`, `layer_1`, ..., and a final norm.

    Dropout is on when the call is given a "dropout" random stream.
    """

    blocks: Sequence[BlockConfig]
    scan: bool = False
    remat: bool = False
    signature_loss: float = 0.0

    @nn.compact
    def __call__(self, x: Hidden, context: Context, memory: Memory | None = None) -> Hidden:
        first = self.blocks[0]
        keys: list[Any] = [None] * (len(self.blocks) + 1)
        if first.dropout and self.has_rng("dropout"):
            keys = list(jax.random.split(self.make_rng("dropout"), len(keys)))
        x = POSITIONS[first.attention.position](first.attention, name="position").embed(x, context)
        x = start = dropout(constrain(x, "batch", "length", None), first.dropout, keys[-1])

        stateful = any(map(self.is_mutable_collection, ("params", "cache", "intermediates")))
        if stateful or not (self.scan or self.remat):
            for i, config in enumerate(self.blocks):
                x = Block(config, name=f"layer_{i}")(x, context, memory, keys[i])
        else:
            for _, group in itertools.groupby(range(len(self.blocks)), self._scan_group):
                x = self._apply_alike(list(group), x, context, memory, keys)
        if self.signature_loss:
            SignatureLoss(self.signature_loss, name="signature")(start, x, context)
        return Norm(first.norm, name="final_norm")(x)

    def _weights(self, i: int) -> dict[str, Any]:
        return {c: self.get_variable(c, f"layer_{i}", {}) for c in ("params", "frozen")}

    def _scan_group(self, i: int) -> object:
        """Equal for layers that one scan can run; unfreezing makes layers differ."""
        return (self.blocks[i], jax.tree.structure(self._weights(i))) if self.scan else i

    def _apply_alike(
        self, layers: list[int], x: Hidden, context: Context, memory: Memory | None, keys: list[Any]
    ) -> Hidden:
        block = Block(self.blocks[layers[0]], parent=None)
        wanted = [collection for collection in REPORTS if self.is_mutable_collection(collection)]

        def apply(x: Hidden, layer: tuple[Any, Any]) -> Any:
            return block.apply(layer[0], x, context, memory, layer[1], mutable=wanted)

        if self.remat:
            apply = jax.checkpoint(apply, prevent_cse=len(layers) == 1)
        inputs = [(self._weights(i), keys[i]) for i in layers]
        if len(layers) == 1:
            x, report = apply(x, inputs[0])
            reports = [report]
        else:
            x, stacked = jax.lax.scan(apply, x, jax.tree.map(lambda *xs: jnp.stack(xs), *inputs))
            reports = [jax.tree.map(lambda x, n=n: x[n], stacked) for n in range(len(layers))]
        for i, report in zip(layers, reports, strict=True):
            for collection, values in report.items():
                self.put_variable(collection, f"layer_{i}", values)
        return x
