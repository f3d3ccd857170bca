"""Plots: arrays in, Matplotlib axes out. Each draws on `ax` if given, or else on a new figure."""

from orthoattn.plots.curves import barcode, histograms, lines, loss_curves, paths
from orthoattn.plots.maps import attention_map, heatmap
from orthoattn.plots.ranking import bars, dots

__all__ = [
    "attention_map",
    "barcode",
    "bars",
    "dots",
    "heatmap",
    "histograms",
    "lines",
    "loss_curves",
    "paths",
]
