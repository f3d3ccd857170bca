"""The measures that come from a run's log."""

from types import SimpleNamespace

import pytest

import orthoattn
from orthoattn.studies.measures import MEASURES


@pytest.mark.parametrize("warmup", ["optimizer.warmup=0.5", "optimizer.warmup_steps=20"])
def test_the_gradient_spread_leaves_out_the_warm_up(warmup):
    config = orthoattn.load_config("quickstart", "train.steps=40", warmup)
    run = SimpleNamespace(config=config, step=40, curve=lambda _: ([10, 20, 30, 40], [9, 9, 1, 3]))
    assert MEASURES["gradient_spread"](run) == 0.5
