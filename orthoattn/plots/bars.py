"""Bar charts."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def bars(values: Mapping[str, float], *, label: str, ax: Axes | None = None) -> Axes:
    """Draws a horizontal bar for each name, the first on top."""
    ax = ax or Figure(figsize=(6, 1 + 0.4 * len(values)), layout="constrained").subplots()
    ax.bar_label(ax.barh(range(len(values)), list(values.values())), fmt="{:,.0f}", padding=3)
    ax.set_yticks(range(len(values)), list(values), parse_math=False)
    ax.invert_yaxis()
    ax.margins(x=0.15)
    ax.set_xlabel(label, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
