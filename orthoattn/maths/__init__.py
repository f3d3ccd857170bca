"""Samplers and penalties for orthogonal matrices."""
