"""What the train loop needs to know of a task and of its data."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import flax.linen as nn
from jaxtyping import Array, Float

from orthoattn.data import Tokenizer
from orthoattn.errors import require
from orthoattn.models.config import NETWORKS
from orthoattn.tasks.config import Setup

Batch = dict[str, Any]  # Arrays with one row an example. "weights" holds each target's weight.
Schema = dict[str, Any]  # What the network must know of the data, as JSON: a vocabulary size, say.


class Dataset(Protocol):
    """Batches hold only the given rows of the global batch."""

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def fingerprint(self) -> str:
        """A hash of the content, whatever files it came from."""

    @property
    def splits(self) -> Mapping[str, Any]: ...

    def train_batches(
        self, *, batch_size: int, seed: int, start_step: int = 0, rows: Sequence[int] | None = None
    ) -> Any:
        """An endless iterator with `close()`, whose batches depend on the seed and step alone."""


class Task(abc.ABC):
    """Is built without data, so that a run can be loaded or compiled where there is none."""

    networks: ClassVar[tuple[str, ...]]
    model: nn.Module

    def __init__(self, setup: Setup, schema: Schema) -> None:
        self.setup, self.schema = setup, schema

    @classmethod
    def check(cls, setup: Setup) -> None:
        """Raises `UserError`, when the config is read, for settings that the task cannot use."""
        network = setup.model.network
        require(
            network in cls.networks
            or NETWORKS[network].__module__.partition(".")[0] != "orthoattn",
            f"task={setup.task} needs model.network={' or '.join(cls.networks)}, not {network}",
        )

    @classmethod
    @abc.abstractmethod
    def open(
        cls, setup: Setup, tokenizer: Tokenizer | None = None, whole_as: str | None = None
    ) -> Dataset:
        """Reads the data, with a run's own tokenizer if given; `whole_as` holds nothing out."""

    @classmethod
    @abc.abstractmethod
    def schema_of(cls, setup: Setup, dataset: Any | None) -> Schema:
        """Without a dataset, what the settings lead one to assume."""

    @abc.abstractmethod
    def batch_shapes(self, batch_size: int) -> Batch:
        """A `jax.ShapeDtypeStruct` for each array of a batch."""

    def tokens_per_row(self) -> int:
        return self.setup.data.seq_len

    @abc.abstractmethod
    def loss(self, model: Any, batch: Batch) -> Float[Array, ""]:
        """The weighted sum of the targets' losses, for a model bound to its variables."""

    @abc.abstractmethod
    def eval_batches(
        self, dataset: Any, split: str, batch_size: int, rows: Sequence[int]
    ) -> Iterator[Batch]:
        """Full-shaped batches in which each target of the split has its weight once."""

    @abc.abstractmethod
    def measure(self, model: Any, batch: Batch) -> Any:
        """The arrays that evaluation keeps of one batch. It runs under jit."""

    @abc.abstractmethod
    def summarise(self, measures: list[Any], dataset: Any, split: str) -> dict[str, Any]:
        """The metrics, "loss" among them, of all of a split's batches or of the first few."""
