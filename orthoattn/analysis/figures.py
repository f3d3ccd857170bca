"""The figures of the report: what each draws for one run, and how to read it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from orthoattn import plots
from orthoattn.analysis import attention, features, matrices, paths, probing
from orthoattn.analysis.capturing import Capture, capture
from orthoattn.analysis.inputs import Example
from orthoattn.errors import UserError, require
from orthoattn.runs.run import Run

_MAP_TOKENS = 24
_PATH_TOKENS = 8


@dataclasses.dataclass
class Subject:
    """A run and an input. Each view of them is computed when a figure first asks for it."""

    name: str
    run: Run
    example: Callable[[], tuple[Example, Example | None]]

    @functools.cached_property
    def start(self) -> Run:
        return probing.untrained(self.run)

    @functools.cached_property
    def trained(self) -> Capture:
        text, target = self.example()
        return capture(self.run, text, target=target)

    @functools.cached_property
    def untrained(self) -> Capture:
        text, target = self.example()
        return capture(self.start, text, target=target)

    @functools.cached_property
    def qk(self) -> tuple[np.ndarray, np.ndarray]:
        return probing.qk_matrices(self.run)


@dataclasses.dataclass(frozen=True)
class Panel:
    """`draw(subject, first subject, ax)` raises `UserError` for a run that it does not apply to."""

    section: str
    title: str
    reading: str
    draw: Callable[[Subject, Subject, Axes], Any]
    square: bool = False


PANELS: list[Panel] = []


def _panel(section: str, title: str, *, square: bool = False) -> Callable[[Any], Any]:
    """The function's docstring is the sentence under its figure."""

    def add(draw: Any) -> Any:
        PANELS.append(Panel(section, title, " ".join((draw.__doc__ or "").split()), draw, square))
        return draw

    return add


def _by_depth(s: Subject, ax: Axes, measure: Callable[[Any], Any], ylabel: str, walk: bool) -> None:
    null = {"untrained": measure(s.untrained.residual)}
    if walk:
        null["random walk"] = measure(paths.random_walk_like(s.trained.residual))
    series = {"trained": measure(s.trained.residual)}
    plots.lines(series, null=null, xlabel="depth", ylabel=ylabel, ax=ax)


def _by_head(s: Subject, ax: Axes, measure: Callable[[Any], np.ndarray], label: str) -> None:
    weights = s.trained.attention
    layers = {f"layer {i}": heads for i, heads in enumerate(measure(weights))}
    plots.dots(layers, label=label, null=measure(attention.uniform_like(weights)).mean(), ax=ax)


@_panel("Training", "Loss")
def _loss(s: Subject, first: Subject, ax: Axes) -> None:
    """Lower is better; a validation curve that turns up while training falls is overfitting."""
    curves = {"training": s.run.curve("loss"), "validation": s.run.curve("valid_loss")}
    require(any(steps for steps, _ in curves.values()), "it has logged no loss")
    plots.loss_curves({name: curve for name, curve in curves.items() if curve[0]}, ax=ax)


@_panel("Training", "Gradient norms by depth")
def _gradients(s: Subject, first: Subject, ax: Axes) -> None:
    """Each block's gradient on one training batch: a steep slope means that it vanishes or
    explodes with depth."""
    require(s.run.metrics(), "it was not trained here")
    trained, null = (probing.gradient_norms(run) for run in (s.run, s.start))
    plots.lines({"trained": trained}, null={"untrained": null}, ylabel="norm", ax=ax).set_ylim(0)


@_panel("Q and K", "Spectrum of Wk")
def _spectrum(s: Subject, first: Subject, ax: Axes) -> None:
    """An orthogonal matrix is a flat line at 1; the steeper the fall, the more a few directions
    dominate."""
    wk = s.qk[1]
    series = {f"layer {i}": matrices.spectrum(wk[i]) for i in sorted({0, len(wk) - 1})}
    null = {"Gaussian": matrices.spectrum(matrices.gaussian_like(wk[0]))}
    plots.lines(series, null=null, xlabel="rank", ylabel="singular value", ax=ax)


@_panel("Q and K", "Distances through one head")
def _distortion(s: Subject, first: Subject, ax: Axes) -> None:
    """How the last layer's first head rescales the distances between tokens: a narrow peak means
    that it keeps their proportions."""
    head = matrices.split_heads(s.qk[0][-1], s.run.config.model.num_heads)[0]
    points = s.trained.residual[-2]
    own, null = (matrices.jl_distortion(w, points) for w in (head, matrices.gaussian_like(head)))
    plots.histograms(
        {"Wq": own}, null={"Gaussian": null}, xlabel="squared distance, after / before", ax=ax
    )


@_panel("Q and K", "Overlap of the heads' subspaces")
def _overlap(s: Subject, first: Subject, ax: Axes) -> None:
    """Off the diagonal, 0 means that two of the last layer's key heads read orthogonal
    directions, and random heads give one over their number."""
    model = s.run.config.model
    overlap = matrices.subspace_overlap(s.qk[1][-1], model.num_kv_heads or model.num_heads)
    plots.heatmap(overlap, ylabel="head", label="mean squared cosine", limits=(0, 1), ax=ax)


@_panel("Attention", "The most focused head", square=True)
def _map(s: Subject, first: Subject, ax: Axes) -> None:
    """Each row shows where one token looks, for the head with the lowest entropy; a stripe just
    below the diagonal reads the previous token."""
    weights, n = s.trained.attention, _MAP_TOKENS
    layer, head = np.unravel_index(attention.entropy(weights).argmin(), weights.shape[:2])
    plots.attention_map(weights[layer, head, :n, :n], s.trained.tokens[:n], ax=ax)
    ax.set_title(f"layer {layer}, head {head}", fontsize="medium")


@_panel("Attention", "Entropy")
def _entropy(s: Subject, first: Subject, ax: Axes) -> None:
    """Each dot is a head: at 0 it picks one token, and at the dashed line it averages them all."""
    _by_head(s, ax, attention.entropy, "bits")


@_panel("Attention", "Previous-token score")
def _previous(s: Subject, first: Subject, ax: Axes) -> None:
    """Each head's weight on the token just before; the dashed line is uniform attention."""
    _by_head(s, ax, attention.previous_token_score, "weight")


@_panel("Attention", "Induction score")
def _induction(s: Subject, first: Subject, ax: Axes) -> None:
    """Each head's weight on what followed an earlier copy of the current token; a head far right of
    the dashed line, uniform attention, copies from the context."""
    _by_head(s, ax, lambda x: attention.induction_score(x, s.trained.tokens), "weight")


@_panel("Attention", "Similarity of the heads")
def _similarity(s: Subject, first: Subject, ax: Axes) -> None:
    """In the last layer, 1 means that two heads attend alike, and 0 that they share no token."""
    similarity = attention.head_similarity(s.trained.attention[-1])
    plots.heatmap(similarity, ylabel="head", label="1 − divergence", limits=(0, 1), ax=ax)


@_panel("Attention", "Divergence from the first run")
def _divergence(s: Subject, first: Subject, ax: Axes) -> None:
    """How differently each head attends from the same head of the first run, which is itself set
    against its untrained start: 0 is the same, and 1 is disjoint."""
    other = s.untrained if s is first else first.trained
    alike = other.tokens == s.trained.tokens and other.attention.shape == s.trained.attention.shape
    require(alike, "its tokens, layers or heads differ from the first run's")
    values = attention.divergence(s.trained.attention, other.attention)
    plots.heatmap(values, label="bits", limits=(0, 1), ax=ax)


@_panel("Paths through depth", "Trajectories", square=True)
def _paths(s: Subject, first: Subject, ax: Axes) -> None:
    """Each line follows one token's direction from its embedding, the hollow dot, through the
    blocks; two components show only a part of the motion."""
    chosen = slice(1, 1 + _PATH_TOKENS)
    plots.paths(paths.unit(s.trained.residual[:, chosen]), s.trained.tokens[chosen], ax=ax)


@_panel("Paths through depth", "Rank collapse")
def _collapse(s: Subject, first: Subject, ax: Axes) -> None:
    """The share of the states that differs between tokens: at 0 all tokens have become alike."""
    _by_depth(s, ax, paths.rank_collapse, "‖X − mean‖ / ‖X‖", walk=True)


@_panel("Paths through depth", "Anisotropy")
def _anisotropy(s: Subject, first: Subject, ax: Axes) -> None:
    """The mean cosine between tokens: 0 is spread evenly, and 1 is a single direction."""
    _by_depth(s, ax, features.anisotropy, "mean cosine", walk=True)


@_panel("Paths through depth", "Speed")
def _speed(s: Subject, first: Subject, ax: Axes) -> None:
    """How far each block moves a token, on average; a block that does nothing is at 0."""
    _by_depth(s, ax, lambda x: paths.trajectory(x).speed.mean(-1), "length of a step", walk=False)
    ax.set(xlabel="layer", ylim=(0, None))


@_panel("Paths through depth", "Turning")
def _turning(s: Subject, first: Subject, ax: Axes) -> None:
    """The angle between one block's step and the next: below a random walk's 90°, the blocks push
    the same way."""
    require(len(s.trained.residual) > 2, "it has one block")
    stacks = s.trained.residual, s.untrained.residual, paths.random_walk_like(s.trained.residual)
    own, start, walk = (paths.trajectory(x).turning for x in stacks)
    null = {"untrained": start, "random walk": walk}
    plots.histograms({"trained": own}, null=null, xlabel="degrees", ax=ax)


@_panel("Paths through depth", "Persistent homology")
def _homology(s: Subject, first: Subject, ax: Axes) -> None:
    """In the cloud of final token directions, H₀ bars end as clusters merge, and a long H₁ bar
    would be a loop; short ones arise in any random cloud."""
    plots.barcode(features.persistence(paths.unit(s.trained.residual[-1, :64])), ax=ax)


@_panel("Feed-forwards", "Selectivity")
def _selectivity(s: Subject, first: Subject, ax: Axes) -> None:
    """For each unit, 1 means that one token alone excites it, and 0 that all do equally."""
    own, null = s.trained.activations, s.untrained.activations
    if own is None or null is None:
        raise UserError("it has no dense feed-forward")
    samples, start = {"trained": features.selectivity(own)}, features.selectivity(null)
    plots.histograms(samples, null={"untrained": start}, xlabel="selectivity", ax=ax)


@_panel("Feed-forwards", "Expert load")
def _load(s: Subject, first: Subject, ax: Axes) -> None:
    """Each expert's share of the choices: even rows are balanced, and a white cell is unused."""
    if s.trained.routing is None:
        raise UserError("it has no experts")
    plots.heatmap(features.expert_load(s.trained.routing), xlabel="expert", label="share", ax=ax)
