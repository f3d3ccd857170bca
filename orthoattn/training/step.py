"""The one train step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from orthoattn.layers.stack import REPORTS
from orthoattn.maths.penalties import PENALTIES
from orthoattn.sharding import constrain
from orthoattn.training import optimizer
from orthoattn.training.config import PenaltyConfig, Recipe
from orthoattn.training.state import Path, TrainState, Tree, is_qk, layer_of

Batch = dict[str, Any]  # Arrays with one row an example. "weights" holds each target's weight.
Metrics = dict[str, Array]
Loss = Callable[[Any, Batch], Float[Array, ""]]  # (bound model, batch) -> weighted sum of losses

_DROPOUT_STREAM = 1


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """Differentiates with respect to `params` alone: `frozen` is only ever read."""

    model: nn.Module
    loss: Loss
    recipe: Recipe
    unfrozen_at: Mapping[Path, int]

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        grads, metrics = self.gradients(state, batch)
        if self.recipe.penalty.kind is not None:
            metrics["penalty"], extra = jax.value_and_grad(self._penalty)(state.params)
            weights = jnp.array(self.recipe.penalty.weights)
            knots = jnp.linspace(0, max(self.recipe.train.steps - 1, 1), len(weights))
            metrics["penalty_weight"] = jnp.interp(state.step, knots, weights)
            grads = optax.tree.add_scale(grads, metrics["penalty_weight"], extra)
        state, update_metrics = optimizer.update(self.recipe, state, grads, self.unfrozen_at)
        metrics |= update_metrics
        # Kept on the device, so that the host need not look at every step's loss.
        healthy = jnp.isfinite(metrics["loss"] + metrics["grad_norm"]) | (state.diverged_at > 0)
        return state.replace(diverged_at=jnp.where(healthy, state.diverged_at, state.step)), metrics

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Tree, Metrics]:
        """Each part is divided by the whole batch's weight, so uneven padding changes nothing."""
        parts = self.recipe.train.accumulation
        total = jnp.maximum(batch["weights"].sum(), 1e-9)
        stream = jax.random.fold_in(jax.random.key(self.recipe.train.seed), _DROPOUT_STREAM)
        keys = jax.random.split(jax.random.fold_in(stream, state.step), parts)

        def of_part(part: Batch, key: PRNGKeyArray) -> tuple[Tree, Metrics]:
            part = {name: constrain(x, "batch", *[None] * (x.ndim - 1)) for name, x in part.items()}
            gradient = jax.grad(self._objective, has_aux=True)
            return gradient(state.params, state.frozen, part, key, total)

        if parts == 1:
            return of_part(batch, keys[0])
        # Every n-th row makes a part, so that each part has rows on every device.
        dealt = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
        shapes = jax.eval_shape(of_part, jax.tree.map(lambda x: x[0], dealt), keys[0])
        sums, _ = jax.lax.scan(
            lambda sums, inputs: (optax.tree.add(sums, of_part(*inputs)), None),
            optax.tree.zeros_like(shapes),
            (dealt, keys),
        )
        return sums

    def _objective(
        self, params: Tree, frozen: Tree, batch: Batch, key: PRNGKeyArray, total: Array
    ) -> tuple[Array, Metrics]:
        loss, reports = self.model.apply(
            {"params": params, "frozen": frozen},
            batch,
            method=self.loss,
            rngs={"dropout": key},
            mutable=REPORTS,
        )
        shares = batch["weights"].reshape(len(batch["weights"]), -1).sum(1) / total

        def mean(rows: Array) -> Array:
            """A network may have cut each row into several."""
            return shares @ rows.reshape(len(shares), -1, *rows.shape[1:]).mean(1)

        extra = sum(map(mean, jax.tree.leaves(reports.get("losses"))))
        statistics = {
            "/".join(path): mean(rows)
            for path, (rows,) in flatten_dict(reports.get("statistics", {})).items()
        }
        return loss / total + extra, {"loss": loss / total, **statistics}

    def _penalty(self, params: Tree) -> Array:
        config = self.recipe.penalty
        assert config.kind is not None
        return sum(map(PENALTIES[config.kind], penalised(config, params)), jnp.zeros(()))


def penalised(config: PenaltyConfig, params: Tree) -> list[Array]:
    """The trained matrices that an orthogonality penalty acts on."""
    return [
        matrix
        for path, matrix in flatten_dict(params).items()
        if path[-1] == "kernel"
        and layer_of(path) is not None
        and (is_qk(path) or config.matrices == "all")
    ]
