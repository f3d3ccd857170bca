"""Compiles a run's train step for a TPU topology, with no TPU and no data."""
