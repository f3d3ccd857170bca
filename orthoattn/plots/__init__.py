"""Plots: arrays in, Matplotlib axes out."""

from orthoattn.plots.bars import bars
from orthoattn.plots.curves import loss_curves

__all__ = ["bars", "loss_curves"]
