"""The `model.*` keys: those of all the parts, and which of them a given model reads."""

from collections.abc import Iterator
from typing import Any

from orthoattn.errors import require
from orthoattn.layers.attention_config import ATTENTIONS, POSITIONS, AttentionSettings
from orthoattn.layers.bert import BertSettings
from orthoattn.layers.caches import CacheSettings
from orthoattn.layers.embedding import EmbeddingSettings
from orthoattn.layers.experts import ExpertSettings, RoutingSettings
from orthoattn.layers.positions import MaxLength
from orthoattn.layers.projections import ProjectionSettings
from orthoattn.layers.recipes import Induction, ShiftRate, TransformSettings
from orthoattn.layers.reservoir import ReservoirSettings
from orthoattn.models.cascade import SegmentSettings
from orthoattn.models.closed_form import ELMSettings
from orthoattn.models.settings import StackSettings
from orthoattn.models.stem import StemSettings
from orthoattn.models.transformer import Stack
from orthoattn.registry import TABLES, Table
from orthoattn.settings import field_names, named, parts_of

NETWORKS: Table[Any] = Table("model.network")  # Filled in `models/__init__.py`.


class ModelConfig(
    ELMSettings,
    ReservoirSettings,
    SegmentSettings,
    StemSettings,
    BertSettings,
    CacheSettings,
    EmbeddingSettings,
    StackSettings,
):
    """A network's shape and variants; `docs/config.md` describes each key."""

    network: str = "decoder"

    def validate(self) -> None:
        NETWORKS[self.network].check(self)
        require(
            self.cache_bits is None or self.uses("cache_bits"),
            f"model.network={self.network} has no cache for model.cache_bits to round",
        )

    def build(self, *, vocab_size: int | None = None, num_outputs: int | None = None) -> Any:
        """The network: over tokens if it has a vocabulary, and with a head if it has outputs."""
        return NETWORKS[self.network].from_config(self, vocab_size, num_outputs)

    def stack(self, *, causal: bool) -> Stack:
        return Stack(self, causal)

    @property
    def needs_max_length(self) -> bool:
        return self.uses("max_length")

    def uses(self, name: str) -> bool:
        """Whether anything in this model reads the key `model.NAME`."""
        return name in field_names(self) and all(name not in idle for _, idle in self._idle())

    def unused(self) -> list[str]:
        """Sentences about the keys that are set although nothing reads them."""
        changed = set(self.changed_keys(*field_names(self)))
        if self.uses("recipe") and self.extras.qk_induction:
            changed.add("model.qk_induction")
        notes = []
        for cause, idle in self._idle():
            if keys := sorted(changed & {f"model.{name}" for name in idle}):
                notes.append(f"{cause} does not use {', '.join(keys)}")
                changed -= set(keys)
        if self.uses("attention") and not self.uses("qk"):
            keys = ["model.qk", *["model.qk_affine"] * self.extras.qk_affine]
            keys += [f"model.position={self.position}"] * POSITIONS[self.position].needs_qk
            notes.append(f"{self._no_qk} these do not apply: {', '.join(keys)}")
        return notes

    @property
    def _no_qk(self) -> str:
        return f"model.attention={self.attention} has no Q and K, so"

    def _idle(self) -> Iterator[tuple[str, set[str]]]:
        """Each cause that leaves some keys unread, with their names."""

        def names(*parts: Any) -> set[str]:
            return set(field_names(*parts))

        network = {"network", "d_model", *NETWORKS[self.network].keys}
        tables = {name: TABLES[f"model.{name}"] for name in network if f"model.{name}" in TABLES}
        del tables["network"]
        variants = [tables[key][name] for key in tables for name in named(getattr(self, key))]
        offered = {key: names(*parts_of(*tables[key].values())) for key in sorted(tables)}
        yield f"model.network={self.network}", names(self) - network.union(*offered.values())
        if not ATTENTIONS[self.attention].has_qk:
            yield f"{self._no_qk} it", names(ProjectionSettings, TransformSettings)
        for key, by_any in offered.items():
            yield f"model.{key}={getattr(self, key)}", by_any - names(*parts_of(*variants))
        if not any(getattr(variant, "needs_max_length", False) for variant in variants):
            yield "a model with no table of positions", names(MaxLength)
        if not self.feed_forward:
            yield (
                "model.feed_forward=false",
                names(ExpertSettings) - names(AttentionSettings),
            )
        if self.num_experts == 1:
            yield "model.num_experts=1", names(RoutingSettings)
        if not self.extras.qk_affine:
            yield "model.qk_affine=false", names(ShiftRate)
        if (self.num_kv_heads or self.num_heads) == 1:
            yield "a single key head stays ordinary, so it", names(Induction)
        if not self.extras.qk_induction:
            yield "model.qk_induction=0", {"qk_induction_start"}
        if self.extras.qk_induction_start >= self.num_layers:
            yield "a model that ends before model.qk_induction_start", {"qk_induction"}
