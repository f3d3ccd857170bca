"""Makes the sharded state of a run, and compiles its step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from orthoattn import kernels
from orthoattn.errors import require
from orthoattn.layers.weights import Variables
from orthoattn.training.config import Recipe
from orthoattn.training.layout import Layout, shardings
from orthoattn.training.state import Path, TrainState, is_qk, layer_of
from orthoattn.training.step import Batch, TrainStep, penalised


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    """`run(state, batch)` gives the next state and metrics, and takes over the state's buffers."""

    run: jax.stages.Compiled
    backends: tuple[str, ...]


class Trainer:
    """A recipe applied to a layout. Each unfreezing begins a phase, with a step of its own."""

    def __init__(self, layout: Layout, recipe: Recipe, frozen_layers: Sequence[int] = ()) -> None:
        self.layout, self.recipe = layout, recipe
        frozen_qk = [
            path for path in flatten_dict(layout.variables.get("frozen", {})) if is_qk(path)
        ]
        self.unfrozen_at = self._schedule(
            [p for p in frozen_qk if layer_of(p) not in frozen_layers]
        )
        require(
            frozen_qk or recipe.train.qk_draws == 1,
            "train.qk_draws picks among frozen Q and K projections, but the model has none",
        )
        require(
            recipe.penalty.kind is None
            or penalised(recipe.penalty, self.abstract_state(2**31).params),
            f"penalty.kind={recipe.penalty.kind} finds no trained matrix to act on: "
            "set model.qk=learned, unfreeze.step or penalty.matrices=all",
        )

    def _schedule(self, paths: list[Path]) -> dict[Path, int]:
        config = self.recipe.unfreeze
        if config.step is None:
            return {}
        require(
            paths and all(path[-1] == "kernel" for path in paths),
            "unfreeze.step needs dense frozen matrices: model.qk=orthogonal or gaussian",
        )
        return {path: config.step + config.every * (layer_of(path) or 0) for path in paths}

    def _unfrozen_before(self, step: int) -> list[Path]:
        return [path for path, at in self.unfrozen_at.items() if at < step]

    def abstract_state(self, step: int) -> TrainState:
        """The shapes and shardings of the state after `step` steps."""
        counter: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=self.layout.replicated)
        params, frozen = (self.layout.variables.get(name, {}) for name in ("params", "frozen"))
        state = TrainState(counter, counter, params, frozen, params, params)
        return state.unfreeze(self._unfrozen_before(step), lambda x: x)

    def initial_state(self, probe: Sequence[Batch] = ()) -> TrainState:
        """With several `qk_draws`, keeps the draw with the lowest loss on the `probe` batches."""
        create, seed = self.layout.initializer(), self.recipe.train.seed
        variables = create(seed)
        if self.recipe.train.qk_draws > 1:
            score = self.layout.evaluator(self.layout.loss)
            draws = (
                _with_qk_of(create(seed, draw), variables)
                for draw in range(self.recipe.train.qk_draws)
            )
            variables = min(draws, key=lambda drawn: sum(float(score(drawn, b)) for b in probe))
        layout = shardings(self.abstract_state(0))
        return jax.jit(TrainState.start, out_shardings=layout, donate_argnums=0)(variables)

    def begins_phase(self, step: int) -> bool:
        return step in self.unfrozen_at.values()

    def enter_phase(self, state: TrainState, step: int) -> TrainState:
        """Unfreezes the weights that are due once `step` steps are done."""
        return state.unfreeze(
            self._unfrozen_before(step + 1),
            lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding),
        )

    def compile(self, step: int = 0) -> CompiledStep:
        """Compiles, from shapes alone, the step of the phase that follows `step` steps."""
        state = self.abstract_state(step + 1)
        step_fn = TrainStep(self.layout.model, self.layout.loss, self.recipe, self.unfrozen_at)

        def train_step(state: TrainState, batch: Batch) -> Any:
            return step_fn(state, batch)

        outputs = shardings(state), self.layout.replicated
        jitted = jax.jit(train_step, out_shardings=outputs, donate_argnums=0)
        with self.layout.in_force(), kernels.record_backends() as backends:
            lowered = jitted.lower(state, self.layout.batch)
        return CompiledStep(lowered.compile(), tuple(sorted(backends)))


def _with_qk_of(drawn: Variables, variables: Variables) -> Variables:
    qk = {path: x for path, x in flatten_dict(drawn["frozen"]).items() if is_qk(path)}
    return {**variables, "frozen": unflatten_dict(flatten_dict(variables["frozen"]) | qk)}
