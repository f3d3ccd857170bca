"""Timings of attention, the train step and decoding."""
