"""Attention from a decoder to an encoder's output."""

from flax import struct
from jaxtyping import Array, Int

from orthoattn.layers.attention import DotProductAttention
from orthoattn.layers.context import Context, positions_in_documents
from orthoattn.layers.positions import Heads, Hidden, Position


@struct.dataclass
class Memory:
    """What cross-attention reads. A query sees the entries that share its segment id."""

    states: Hidden
    segment_ids: Int[Array, "batch length"]


class CrossAttention(DotProductAttention):
    """Takes its keys and values from a `Memory`, with no position encoding."""

    def mix(self, x: Hidden, context: Context, memory: Memory) -> Heads:  # type: ignore[override]
        query, key, query_affine, key_affine = self.qk_layers()
        value = self.value_layer()

        def project() -> tuple[Heads, Heads]:
            k, v = key_affine(key(memory.states)), value(memory.states)
            return self.split_heads(k), self.split_heads(v)

        q = self.split_heads(query_affine(query(x)))
        k, v = context.once(self, "cache", "memory", project)
        positions = positions_in_documents(memory.segment_ids)
        across = context.replace(key_segment_ids=memory.segment_ids, key_positions=positions)
        return self.kernel(q, k, v, across, Position(self.config))
