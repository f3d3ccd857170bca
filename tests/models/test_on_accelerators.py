"""Whole models with an accelerator's defaults, against the plain formula in float32 on the CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from orthoattn.bench.workloads import random_batch
from orthoattn.inference.sampling import decode_step
from orthoattn.inference.scoring import Window, score_windows
from orthoattn.models import ModelConfig
from orthoattn.models.losses import next_token_loss

pytestmark = [
    pytest.mark.device,
    pytest.mark.skipif("jax.default_backend() == 'cpu'", reason="needs a gpu or a tpu"),
]
CONFIG = ModelConfig(d_model=256, num_layers=2, num_heads=4, recipe="tuned")
VOCAB, LENGTH = 512, 300
BATCH = random_batch(2, LENGTH, VOCAB) | {"segment_ids": np.repeat([[1, 2]] * 2, [130, 170], 1)}


def build(**settings):
    model = dataclasses.replace(CONFIG, **settings).build(vocab_size=VOCAB)
    return model, jax.device_get(jax.jit(model.init)(jax.random.key(0), BATCH["inputs"]))


def exactly(function, model, *arguments):
    exact = dataclasses.replace(model.config, dtype="float32", backend="reference")
    arguments = jax.device_put(arguments, jax.devices("cpu")[0])
    run = jax.jit(function, static_argnums=0)
    return jax.device_get(run(exact.build(vocab_size=VOCAB), *arguments))


def logits_of(model, variables, tokens):
    return model.apply(variables, tokens)


def relative_error(got, want):
    difference = jax.tree.map(lambda a, b: np.float32(a) - b, got, want)
    return optax.tree.norm(difference) / optax.tree.norm(want)


@pytest.mark.parametrize(
    "settings",
    [
        {"qk": "learned"},
        {"qk": "shift", "recipe": "late_induction", "scan_layers": True, "remat": True},
        {"qk": "shift", "recipe": "features", "num_layers": 3},
        {"position": "alibi", "num_kv_heads": 2, "window": 100},
    ],
    ids=str,
)
def test_a_packed_batch_gets_the_exact_gradient_within_rounding(settings):
    def gradient(model, variables, batch):
        def loss(params):
            return model.apply({**variables, "params": params}, batch, method=next_token_loss)

        return jax.grad(loss)(variables["params"])

    model, variables = build(**settings)
    got = jax.jit(gradient, static_argnums=0)(model, variables, BATCH)
    assert relative_error(got, exactly(gradient, model, variables, BATCH)) < 0.05


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 0.03),
        ({"window": 100, "num_kv_heads": 2}, 0.03),
        ({"cache": "keys"}, 0.03),
        ({"cache": "keys", "cache_bits": 8}, 0.03),
        ({"cache": "keys", "cache_bits": 4}, 0.15),
        ({"cache_bits": 4}, 0.15),
    ],
    ids=str,
)
def test_each_cache_gives_the_logits_of_a_whole_pass(settings, tolerance):
    (model, variables), tokens = build(**settings), BATCH["inputs"]
    step = jax.jit(lambda v, caches, x: decode_step(model, v, caches, x, LENGTH))
    _, caches = step(variables, {}, tokens[:, :-8])
    got = []
    for i in range(LENGTH - 8, LENGTH):
        logits, caches = step(variables, caches, tokens[:, i : i + 1])
        got.append(logits)
    want = exactly(logits_of, build(**settings | {"cache_bits": None})[0], variables, tokens)
    assert relative_error(jnp.stack(got, 1), want[:, -8:]) < tolerance


@pytest.mark.parametrize("shared", [0, 200])
def test_scores_are_those_of_a_whole_pass(shared):
    model, variables = build()
    texts = random_batch(4, 220, VOCAB)["inputs"].copy()
    texts[:, :shared] = texts[0, :shared]
    requests = [Window(tuple(text[:-1]), text[-10:]) for text in texts.tolist()]
    got, _ = score_windows(
        model, variables, requests, max_length=512, batch_tokens=1024, advance=id
    )
    logs = jax.nn.log_softmax(exactly(logits_of, model, variables, texts[:, :-1]))
    want = np.take_along_axis(np.asarray(logs)[:, -10:], texts[:, -10:, None], 2).sum((1, 2))
    np.testing.assert_allclose(got, want, atol=0.2)
