import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from orthoattn.tasks.metrics import METRICS

RNG = np.random.default_rng(0)
BINARY, CLASSES = RNG.integers(0, 2, (2, 200)), RNG.integers(0, 5, (2, 200))
SCORES = RNG.normal(size=(2, 200)).cumsum(0).round(1)  # Rounded, so that ranks tie.


@pytest.mark.parametrize(
    ("name", "oracle", "data"),
    [
        ("accuracy", metrics.accuracy_score, CLASSES),
        ("f1", metrics.f1_score, BINARY),
        ("macro_f1", lambda *x: metrics.f1_score(*x, average="macro"), CLASSES),
        ("matthews", metrics.matthews_corrcoef, BINARY),
        ("matthews", metrics.matthews_corrcoef, (BINARY[0], np.ones(200, int))),
        ("pearson", lambda *x: stats.pearsonr(*x).statistic, SCORES),
        ("spearman", lambda *x: stats.spearmanr(*x).statistic, SCORES),
        ("rmse", metrics.root_mean_squared_error, SCORES),
    ],
)
def test_a_metric_equals_scikit_learns_or_scipys(name, oracle, data):
    assert METRICS[name](*data) == pytest.approx(oracle(*data))
