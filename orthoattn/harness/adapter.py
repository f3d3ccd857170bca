"""lm-eval's three kinds of request, answered by `score` and `generate`."""

import collections
import json
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from orthoattn.data.chat.messages import conversation
from orthoattn.errors import require
from orthoattn.runs.generation import generate
from orthoattn.runs.prompts import chat_template
from orthoattn.runs.run import Run
from orthoattn.runs.scoring import score, scoring_tokenizer

# At these values, the options of `transformers` that `generate` lacks change nothing.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("min_p", "min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    "length_penalty": 1,
    "early_stopping": False,
    "use_cache": True,
}


class HarnessModel(LM):
    """A run as the `model` of `lm_eval.simple_evaluate`. `batch_tokens` is that of `score`."""

    def __init__(self, run: Run, *, batch_tokens: int | None = None) -> None:
        super().__init__()
        scoring_tokenizer(run)  # Another kind of run is refused before any data is fetched.
        self.run, self.batch_tokens, self._template = run, batch_tokens, chat_template(run)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        return score(self.run, pairs, batch_tokens=self.batch_tokens)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        pairs = [("", request.args[0]) for request in requests]
        return [total for total, _ in score(self.run, pairs, batch_tokens=self.batch_tokens)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        alike = collections.defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(_options(request.args[1]))].append(index)
        texts: dict[int, str] = {}
        for options, indices in alike.items():
            prompts = [requests[index].args[0] for index in indices]
            # A seed each, since a task that wants several samples repeats its request.
            written = generate(self.run, prompts, seed=indices, **json.loads(options))
            texts |= zip(indices, written, strict=True)
        return [texts[index] for index in range(len(requests))]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._template.prompt(conversation(chat_history), go_on=not add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The template's text, which lm-eval records beside the results."""
        require(isinstance(chat_template, bool), "only the default chat template can be applied")
        return str(self._template.source) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """What lm-eval keys its cache of prompts by."""
        return self._template.fingerprint

    def get_model_info(self) -> dict[str, Any]:
        """What lm-eval records beside the results."""
        return {"model": str(self.run.workdir), "step": self.run.step}


def _options(generation_kwargs: dict[str, Any]) -> dict[str, Any]:
    """A task's settings, as `generate` takes them."""
    asked = dict(normalize_gen_kwargs(generation_kwargs))
    options = {
        "stop": [text for text in asked.pop("until") if text],
        "max_tokens": asked.pop("max_gen_toks"),
        "temperature": asked.pop("temperature", 1.0) * asked.pop("do_sample"),
        "top_k": max(asked.pop("top_k", None) or 0, 0) or None,  # 0 and -1 keep every token.
        "top_p": asked.pop("top_p", None),
    }
    unmet = {name: x for name, x in asked.items() if x not in (None, _NEUTRAL.get(name))}
    require(not unmet, f"generate has no counterpart of the task's generation_kwargs {unmet}")
    return options
