"""Classifying short recordings."""

from orthoattn.data import Tokenizer
from orthoattn.data.examples.audio import read_sounds, sound_inputs
from orthoattn.data.examples.dataset import Examples
from orthoattn.data.examples.labelled import Labelled
from orthoattn.tasks.base import Batch, only_path
from orthoattn.tasks.config import Setup
from orthoattn.tasks.supervised import (
    FILE_KEYS,
    SPLITTING_KEYS,
    Supervised,
    sequence_shapes,
    untokenized,
)


class Speech(Supervised):
    """`data.seq_len` counts frames, of which there are 100 a second."""

    networks = ("speech", "esn", "elm", "elm_ae")
    keys = ("audio", "data.seq_len", *FILE_KEYS, *SPLITTING_KEYS)
    reading_keys = FILE_KEYS

    @classmethod
    def open(
        cls, setup: Setup, tokenizer: Tokenizer | None = None, whole_as: str | None = None
    ) -> Examples[Labelled]:
        cls.report_unused(setup)
        splits = read_sounds(only_path(setup), setup.examples, whole_as)
        length = setup.data.seq_len
        return untokenized(setup, splits, lambda sounds: sound_inputs(sounds, setup.audio, length))

    def input_shapes(self, batch_size: int) -> Batch:
        return sequence_shapes(batch_size, self.setup.data.seq_len, self.setup.audio.mels)
