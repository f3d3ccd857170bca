"""Plots: arrays in, Matplotlib axes out."""

from orthoattn.plots.curves import loss_curves

__all__ = ["loss_curves"]
