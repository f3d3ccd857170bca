"""Orthogonal Random Attention."""
