"""AdamW from Optax's parts, in which each weight counts its steps from when it began to train."""

from collections.abc import Mapping

import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from orthoattn.training.config import Recipe
from orthoattn.training.state import Path, TrainState, Tree


def learning_rate(recipe: Recipe, step: Array | int) -> Array:
    """The rate of the update that follows `step` earlier ones; the first is not zero."""
    config, peak = recipe.optimizer, recipe.train.learning_rate
    warmup = int(config.warmup * recipe.train.steps)
    length = recipe.train.steps - warmup
    if config.decay == "cosine":
        decay = optax.cosine_decay_schedule(peak, length, config.final_rate)
    else:
        decay = optax.linear_schedule(peak, peak * config.final_rate, length)
    return jnp.where(step < warmup, peak * (step + 1) / max(warmup, 1), decay(step - warmup))


def update(
    recipe: Recipe, state: TrainState, grads: Tree, unfrozen_at: Mapping[Path, int]
) -> tuple[TrainState, dict[str, Array]]:
    """Clips the gradients and takes a step. Only matrices decay."""
    config = recipe.optimizer
    adam = optax.scale_by_adam(config.beta1, config.beta2)
    rate, norm = learning_rate(recipe, state.step), optax.tree.norm(grads)
    shrink = 1.0 if config.clip_norm is None else jnp.minimum(1, config.clip_norm / norm)

    params, mu, nu = (flatten_dict(tree) for tree in (state.params, state.mu, state.nu))
    for path, grad in flatten_dict(grads).items():
        before = optax.ScaleByAdamState(state.step - unfrozen_at.get(path, 0), mu[path], nu[path])
        direction, (_, mu[path], nu[path]) = adam.update(shrink * grad, before)
        if grad.ndim >= 2:
            direction += config.weight_decay * params[path]
        params[path] -= rate * direction

    state = state.replace(
        step=state.step + 1,
        params=unflatten_dict(params),
        mu=unflatten_dict(mu),
        nu=unflatten_dict(nu),
    )
    return state, {"grad_norm": norm, "learning_rate": rate}
