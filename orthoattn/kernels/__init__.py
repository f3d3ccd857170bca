"""Attention kernels: one front door, `attention`, and one module a backend."""

from orthoattn.kernels.bias import ALiBi, T5Bias
from orthoattn.kernels.dispatch import attention, record_backends

__all__ = ["ALiBi", "T5Bias", "attention", "record_backends"]
