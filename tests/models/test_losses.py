import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from orthoattn.models import ModelConfig
from orthoattn.models.flops import flops_per_token
from orthoattn.models.losses import cross_entropy


@pytest.mark.parametrize("chunks", [None, 3, 7])
def test_the_chunked_loss_and_its_gradients_equal_optaxs(chunks):
    rng = np.random.default_rng(0)
    hidden, table = np.float32(9 * rng.normal(size=(2, 7, 4))), np.float32(rng.normal(size=(11, 4)))
    targets, weights = rng.integers(11, size=(2, 7)), np.float32(rng.integers(3, size=(2, 7)))

    def plain(hidden, table):
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets)
        return 0.5 * jnp.sum(weights * losses)

    def ours(hidden, table):
        return 0.5 * cross_entropy(hidden, table, targets, weights, chunks=chunks)

    actual, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, table) for f in (ours, plain)
    )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-4), actual, expected
    )
    assert ours(hidden, table) == pytest.approx(float(expected[0]), rel=1e-5)


@pytest.mark.parametrize(
    ("qk", "squares"), [("learned", 72), ("orthogonal", 68), ("permutation", 60)]
)
def test_a_layers_flops_are_those_worked_out_by_hand(qk, squares):
    config = ModelConfig(d_model=768, num_layers=1, num_heads=12, qk=qk)
    counted = flops_per_token(config, vocab_size=0, keys=256, backward=True)
    assert counted == squares * 768**2 + 12 * 256 * 768
