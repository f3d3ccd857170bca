"""Solves a closed-form network's readouts over sharded batches, in place of gradient steps."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from orthoattn.layers.weights import Variables
from orthoattn.models.closed_form import ClosedForm, solve_ridge
from orthoattn.training.layout import Layout
from orthoattn.training.step import Batch


def fit(layout: Layout, variables: Variables, batches: Callable[[], Iterable[Batch]]) -> Variables:
    """Each stage takes one pass over `batches()`: inputs, targets, weights, any segment_ids."""
    model = layout.model
    assert isinstance(model, ClosedForm)
    for stage in model.stages:
        sums = layout.evaluator(functools.partial(_normal_equations, stage))
        beta = solve_ridge((sums(variables, batch) for batch in batches()), model.ridge)
        variables = layout.adopt({**variables, "params": {**variables["params"], stage: beta}})
    return variables


def _normal_equations(stage: str, model: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    targets = batch["targets"]
    if jnp.issubdtype(targets.dtype, jnp.integer):
        targets = jax.nn.one_hot(targets, model.num_outputs)
    targets = targets.reshape(len(targets), -1)
    phi, targets = model.problem(stage, batch["inputs"], batch.get("segment_ids"), targets)
    product = functools.partial(jnp.matmul, phi.T * batch["weights"], precision="highest")
    return product(phi), product(targets)
