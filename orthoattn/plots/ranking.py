"""One row for each name."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from orthoattn.plots.style import COLOURS, axes, legible, line_style, name_axes, plain


def _rows(ax: Axes | None, names: Iterable[str], label: str) -> Axes:
    labels = list(map(legible, names))
    ax = axes(ax, (6, 1 + 0.4 * len(labels)))
    ax.set_yticks(range(len(labels)), labels, **plain())
    ax.set_ylim(len(labels) - 0.4, -0.6)
    name_axes(ax, label)
    return ax


def bars(values: Mapping[str, float], *, label: str, ax: Axes | None = None) -> Axes:
    """Draws a horizontal bar for each name, the first on top."""
    ax = _rows(ax, values, label)
    drawn = ax.barh(range(len(values)), list(values.values()), color=COLOURS[0])
    texts = [f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}" for x in values.values()]
    ax.bar_label(drawn, texts, padding=3)
    ax.margins(x=0.2)
    return ax


def dots(
    samples: Mapping[str, Sequence[float | None]],
    *,
    label: str,
    null: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws a dot for each of a name's values, a stroke at their mean, and a dashed `null`."""
    ax = _rows(ax, samples, label)
    if null is not None:
        ax.axvline(null, **line_style(0, 0))
    for row, values in enumerate(samples.values()):
        x, colour = np.array(values, float), COLOURS[row % len(COLOURS)]
        ax.plot(x, np.full(len(x), row), "o", color=colour, alpha=0.55, markersize=5)
        ax.plot(x.mean(), row, "|", color=colour, markersize=16, markeredgewidth=2)
    ax.grid(axis="x", alpha=0.25)
    return ax
