import jax
import numpy as np
import pytest
from sklearn.linear_model import Ridge

from orthoattn import UserError
from orthoattn.models import ELM, EchoStateNetwork, ELMAutoencoder

KEY = jax.random.key(0)
X, Y = np.split(np.float32(np.random.default_rng(0).normal(size=(30, 10))), [8], axis=1)


def identity(x):
    return x


@pytest.mark.parametrize("kind", ["orthogonal", "gaussian", "sparse"])
def test_sixty_units_interpolate_thirty_points(kind):
    elm = ELM(60, 2, ridge=1e-9, random_weights=kind)
    np.testing.assert_allclose(elm.predict(elm.fit(KEY, X, Y), X), Y, atol=1e-3)


def test_the_readout_is_scikit_learns_ridge():
    elm = ELM(12, 2, ridge=0.7)
    variables = elm.fit(KEY, X, Y)
    hidden = variables["frozen"]["hidden"]
    features = np.c_[np.tanh(X @ hidden["kernel"] + hidden["bias"]), np.ones(30)]
    oracle = Ridge(0.7, fit_intercept=False).fit(features, Y)
    np.testing.assert_allclose(elm.predict(variables, X), oracle.predict(features), atol=1e-4)


def test_a_linear_square_autoencoder_finds_the_transpose():
    autoencoder = ELMAutoencoder(8, 2, ridge=1e-9, activation=identity, bias_scale=0)
    variables = autoencoder.fit(KEY, X, Y)
    a = variables["frozen"]["hidden"]["kernel"]
    np.testing.assert_allclose(variables["params"]["decoder"], a.T, atol=1e-4)
    np.testing.assert_allclose(autoencoder.apply(variables, X, method="encode"), X @ a, atol=1e-4)


def test_a_linear_reservoir_of_twenty_units_has_memory_capacity_twenty():
    u = np.float32(np.random.default_rng(0).normal(size=20_000))
    delayed = np.stack([np.roll(u, lag) for lag in range(120)], axis=1)
    esn = EchoStateNetwork(20, 120, ridge=1e-9, spectral_radius=0.95, activation=identity)
    recalled = esn.predict(esn.fit(KEY, u[None, :, None], delayed[None]), u[None, :, None])[0]
    capacity = sum(np.corrcoef(a, b)[0, 1] ** 2 for a, b in zip(recalled.T, delayed.T, strict=True))
    assert capacity == pytest.approx(20, abs=0.3)


def test_a_radius_of_one_and_misshapen_targets_are_refused():
    with pytest.raises(UserError, match="spectral_radius"):
        EchoStateNetwork(4, 2, spectral_radius=1).fit(KEY, X[None], Y[None])
    with pytest.raises(UserError, match=r"y must have shape \(30, 2\)"):
        ELM(4, 2).fit(KEY, X, Y[:, 0])
