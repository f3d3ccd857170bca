"""Training curves."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def loss_curves(
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]], *, ax: Axes | None = None
) -> Axes:
    """Draws a line for each label's steps and losses."""
    ax = ax or Figure(figsize=(6, 3.6), layout="constrained").subplots()
    lines = [
        ax.plot(steps, losses, marker="o" if len(steps) < 20 else None, markersize=4)[0]
        for steps, losses in curves.values()
    ]
    for text in ax.legend(lines, list(curves), frameon=False).get_texts():
        text.set_parse_math(False)
    ax.set(xlabel="step", ylabel="loss (nats)")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    return ax
