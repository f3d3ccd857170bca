"""A rewritten model has frozen orthonormal heads, and the logits that it had."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import orthoattn
from orthoattn import UserError
from orthoattn.cli import main
from tests.convert.runs import logits, random_run
from tests.support import losses, write_text

QK = ("query", "kernel"), ("key", "kernel")
GPT2 = "model.position=learned", "model.use_bias=true", "model.qkv_bias=true"


def slow(*settings):
    return pytest.param(settings, marks=pytest.mark.slow)


def matrices(run, collection):
    flat = flatten_dict(jax.device_get(run.variables[collection]))
    return {path: x for path, x in flat.items() if path[-2:] in QK}


@pytest.mark.parametrize(
    "settings",
    [
        ("model.qk=learned", *GPT2),
        ("model.qk=learned", "model.num_kv_heads=2", "model.qk_norm=true", "model.qkv_bias=true"),
        slow("model.qk=learned", "model.recipe=tuned"),
        slow("model.qk=shift", "model.recipe=late_induction", "model.position=alibi"),
        slow("model.qk=learned", "model.position=alibi", "model.qkv_bias=true"),
        slow("model.qk=[gaussian,learned]", "model.position=t5", "model.qk_affine=true"),
        slow("model.qk=hadamard", "model.qk_low_rank=0.25", "model.qk_head_map=true"),
        slow("model.qk=learned", "model.head_dim=8", "model.position=path"),
        slow("model.qk=orthogonal", "model.qk_sampling=tied", "model.position=none"),
    ],
    ids=" ".join,
)
def test_the_logits_stay_and_each_head_is_frozen_and_orthonormal(tmp_path, settings):
    before = random_run(tmp_path / "a", *settings)
    orthoattn.orthogonalize(before, tmp_path / "b")
    after = orthoattn.load(tmp_path / "b")
    np.testing.assert_allclose(logits(after), logits(before), atol=1e-4)

    size, frozen = after.config.model.head_size, matrices(after, "frozen")
    assert len(frozen) == 4
    assert not matrices(after, "params")
    for matrix in frozen.values():
        heads = matrix.reshape(16, -1, size).swapaxes(0, 1)
        np.testing.assert_allclose(heads.mT @ heads - np.eye(size), 0, atol=1e-5)


@pytest.mark.slow
def test_fine_tuning_starts_from_the_same_loss_and_leaves_q_and_k_alone(tmp_path, capsys):
    random_run(tmp_path / "a", "model.qk=learned", *GPT2)
    main(["orthogonalize", str(tmp_path / "a"), "--workdir", str(tmp_path / "b")])
    assert "learned and not random" in capsys.readouterr().out

    def tune(name):
        data = f"data.path={write_text(tmp_path / 'text.txt')}", "data.seq_len=12"
        steps = "train.steps=2", "train.log_every=1", "eval.every=0", "eval.sample_tokens=0"
        config = orthoattn.load_config("quickstart", f"init.run={tmp_path / name}", *data, *steps)
        return orthoattn.train(config, tmp_path / f"tuned-{name}")

    learned, frozen = tune("a"), tune("b")
    assert losses(frozen.workdir)[0] == pytest.approx(losses(learned.workdir)[0], abs=1e-5)
    start = matrices(orthoattn.load(tmp_path / "b"), "frozen")
    jax.tree.map(np.testing.assert_array_equal, matrices(frozen, "frozen"), start)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.attention=uniform", "attention=uniform has no Q and K"),
        ("model.head_dim=32", "cannot be orthonormal"),
        ("model.qk_key_mix=0.5", "qk_key_mix acts on the channels"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_and_leaves_nothing(tmp_path, setting, message):
    run = random_run(tmp_path / "a", "model.qk=learned", "model.position=alibi", setting)
    with pytest.raises(UserError, match=message):
        orthoattn.orthogonalize(run, tmp_path / "b")
    assert not (tmp_path / "b").exists()
    with pytest.raises(UserError, match="already holds a run"):
        orthoattn.orthogonalize(run, run.workdir)
