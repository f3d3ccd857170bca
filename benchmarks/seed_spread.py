"""Where language models that differ only in their seed differ in loss, beside their logits."""

import argparse
import functools

import jax
import numpy as np

import orthoattn
from orthoattn.layers.recording import COLLECTION
from orthoattn.runs.by_position import token_losses
from orthoattn.runs.evaluation import own_data
from orthoattn.runs.run import Run, task_of
from orthoattn.training.attention_logits import largest_of

ROWS = 16


def in_capitalised_words(run: Run, tokens: np.ndarray) -> np.ndarray:
    """Which tokens of a text belong to a word that starts with a capital, as names do."""
    assert run.tokenizer
    spell = functools.cache(lambda token: run.tokenizer.decode([run.tokenizer.start, 0, token]))
    before = len(run.tokenizer.decode([run.tokenizer.start, 0]))  # Keeps a token's first space.
    found, inside = [], False
    for piece in (spell(int(token))[before:] for token in tokens):
        inside = (inside and piece[:1].isalpha()) or piece.strip()[:1].isupper()
        found.append(inside)
    return np.array(found)


def largest_logit(run: Run, tokens: np.ndarray) -> float:
    _, sown = run.model.apply(run.variables, tokens, mutable=COLLECTION)
    return float(largest_of(sown))


def measure(run: Run, split: str) -> dict[str, float]:
    """The loss, as the sum of two parts, each in nats over all the tokens."""
    score = jax.jit(functools.partial(run.model.apply, method=token_losses))
    rows = task_of(run).eval_batches(own_data(run), split, ROWS, range(ROWS))
    batches = [jax.device_get(score(run.variables, batch)) for batch in rows]
    tokens, losses = (
        np.concatenate([batch[name][batch["weights"] > 0] for batch in batches])
        for name in ("targets", "losses")
    )
    capitalised = in_capitalised_words(run, tokens)
    return {
        "loss": losses.mean(),
        "in capitalised words": (losses * capitalised).mean(),
        "in the rest": (losses * ~capitalised).mean(),
        "share capitalised": capitalised.mean(),
        "largest logit": largest_logit(run, batches[0]["inputs"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--split", default="valid")
    arguments = parser.parse_args()
    rows = [measure(orthoattn.load(folder), arguments.split) for folder in arguments.runs]
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"{name:22}", *(f"{x:9.4f}" for x in values), f"  sd {np.std(values, ddof=1):.4f}")


if __name__ == "__main__":
    main()
