"""How likely a language model finds given continuations."""

import logging
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from rich.progress import Progress

from orthoattn import sharding
from orthoattn.config.variants import TASKS
from orthoattn.data import Tokenizer
from orthoattn.data.tokenizers.framing import model_input
from orthoattn.errors import require
from orthoattn.inference.scoring import Window, score_windows, windows
from orthoattn.runs.prompts import context_length, tokenizer_of
from orthoattn.runs.reporting import console
from orthoattn.runs.run import Run

_log = logging.getLogger(__name__)


def score(
    run: Run, pairs: Iterable[tuple[str, str]], *, batch_tokens: int | None = None
) -> list[tuple[float, bool]]:
    """Each continuation's log-likelihood in nats, and whether greedy decoding would write it.

    They are counted as EleutherAI's lm-eval counts them; `docs/evaluation.md` has the rules.

    Args:
      run: A language model.
      pairs: `(context, continuation)`. With an empty context, the continuation begins a document.
      batch_tokens: How many tokens a device reads at once; by default 8,192 on a GPU, else 1,024.
    """
    require(
        batch_tokens is None or batch_tokens > 0,
        f"batch_tokens must be positive, not {batch_tokens}",
    )
    tokenizer, size = scoring_tokenizer(run), context_length(run)
    encoded = [encode_pair(tokenizer, pair) for pair in pairs]
    if cut := sum(len(context) > 1 and len(context + rest) > size + 1 for context, rest in encoded):
        _log.warning(
            "%d of %d contexts lose their beginning: the model reads %d tokens",
            *(cut, len(encoded), size),
        )
    parts = [(i, window) for i, pair in enumerate(encoded) for window in windows(*pair, size)]
    logs, likeliest = log_likelihoods(run, [window for _, window in parts], size, batch_tokens)
    owners = np.array([i for i, _ in parts], int)
    totals, misses = (np.bincount(owners, x, len(encoded)) for x in (logs, ~likeliest))
    return [(float(total), not missed) for total, missed in zip(totals, misses, strict=True)]


def log_likelihoods(
    run: Run, requests: Sequence[Window], max_length: int, batch_tokens: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`score_windows` on the run's mesh, with a progress bar."""
    if batch_tokens is None:
        batch_tokens = 8192 if jax.default_backend() == "gpu" else 1024
    screen = console.console()
    bar = Progress(console=screen, transient=True, disable=not screen.is_terminal)
    with jax.set_mesh(sharding.make_mesh(run.config.mesh)), bar:
        job = bar.add_task("scoring", total=len(requests))
        return score_windows(
            run.model,
            run.variables,
            requests,
            max_length=max_length,
            batch_tokens=batch_tokens,
            advance=lambda done: bar.advance(job, done),
        )


def scoring_tokenizer(run: Run) -> Tokenizer:
    """The tokenizer of a run that can score text."""
    task = run.config.task
    require(TASKS[task].continues_text, f"task={task} scores no continuations: language_model does")
    return tokenizer_of(run)


def encode_pair(tokenizer: Tokenizer, pair: tuple[str, str]) -> tuple[list[int], list[int]]:
    """Encodes the two texts as one, so whitespace between them goes with the continuation."""
    require(
        isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(x, str) for x in pair),
        f"score takes a list of (context, continuation) strings, but it holds {pair!r:.60}",
    )
    context, continuation = pair
    before = model_input(tokenizer, context.rstrip())
    whole = model_input(tokenizer, context + continuation)
    if not context.strip() and whole[: len(before)] != before:
        whole = before + whole  # The start token stands for the empty context.
    after = whole[len(before) :]
    require(
        after or not continuation.strip(),
        f"the continuation {continuation!r} has no token of its own, as it merges with the end of "
        f"{context[-30:]!r}: divide the text between two words",
    )
    return before, after
