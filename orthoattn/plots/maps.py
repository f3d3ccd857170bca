"""Matrices as colour."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from orthoattn.errors import require
from orthoattn.plots.style import axes, legible, name_axes, plain

_MOST_LABELS = 64


def heatmap(
    values: ArrayLike,
    *,
    xlabel: str = "head",
    ylabel: str = "layer",
    label: str = "",
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws a matrix beside its colour scale; one with both signs is centred on zero."""
    ax, x = axes(ax, (4.4, 3.6)), np.asarray(values, float)
    require(x.ndim == 2, f"expected one matrix, not {x.shape}: pick a layer or a head first")
    largest = np.nanmax(np.abs(x))
    low, high = limits or (-largest if np.nanmin(x) < 0 else 0, largest)
    colours = "RdBu_r" if low < 0 else "Blues"
    image = ax.imshow(x, colours, vmin=low, vmax=high, aspect="auto", interpolation="none")
    ax.figure.colorbar(image, ax=ax, shrink=0.8).set_label(legible(label), **plain())
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.spines[:].set_visible(False)
    name_axes(ax, xlabel, ylabel)
    return ax


def attention_map(
    weights: ArrayLike,
    tokens: Sequence[str],
    keys: Sequence[str] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draws one head: a row for each query token, and a column for each key. `·` is a space."""
    keys = tokens if keys is None else keys
    require(
        np.shape(weights) == (len(tokens), len(keys)),
        f"expected one head's {len(tokens)} x {len(keys)} weights, not {np.shape(weights)}",
    )
    side = min(3 + 0.1 * len(tokens), 9)
    ax = axes(ax, (side + 0.8, side))
    heatmap(weights, xlabel="key", ylabel="query", label="weight", limits=(0, 1), ax=ax)
    for axis, labels, turn in ((ax.xaxis, keys, 90), (ax.yaxis, tokens, 0)):
        if len(labels) <= _MOST_LABELS:
            shown = [legible(label.replace(" ", "·")) for label in labels]
            size = 9 if len(labels) <= 24 else 7
            axis.set_ticks(range(len(labels)), shown, rotation=turn, fontsize=size, **plain())
    ax.tick_params(length=0)
    ax.set_aspect("equal")
    return ax
