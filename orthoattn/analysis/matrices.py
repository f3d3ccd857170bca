"""Measures of projection matrices. Their null is `gaussian_like`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist

from orthoattn.errors import require


def gaussian_like(w: ArrayLike, seed: int = 0) -> np.ndarray:
    """N(0, 1/rows) matrices of the same shape."""
    shape = np.shape(w)
    return np.random.default_rng(seed).normal(size=shape) / np.sqrt(shape[-2])


def spectrum(w: ArrayLike) -> np.ndarray:
    """The singular values of each matrix, largest first."""
    return np.linalg.svd(np.asarray(w, float), compute_uv=False)


def orthogonality_error(w: ArrayLike) -> np.ndarray:
    """‖WᵀW − I‖₂ of each matrix, or ‖WWᵀ − I‖₂ of a wide one.

    >>> float(orthogonality_error(2 * np.eye(8, 4)))
    3.0
    """
    return np.abs(spectrum(w) ** 2 - 1).max(-1)


def condition_number(w: ArrayLike) -> np.ndarray:
    """The largest singular value of each matrix over its smallest."""
    return np.linalg.cond(np.asarray(w, float))


def jl_distortion(w: ArrayLike, points: ArrayLike) -> np.ndarray:
    """‖(x − y)W‖² / ‖x − y‖² × rows / columns, for each pair of distinct points.

    1 is no distortion. The factor makes up for the share of the norm that a narrow W drops.
    """
    w, points = np.asarray(w, float), np.asarray(points, float)
    before, after = pdist(points, "sqeuclidean"), pdist(points @ w, "sqeuclidean")
    return after[before > 0] / before[before > 0] * w.shape[0] / w.shape[1]


def split_heads(w: ArrayLike, heads: int) -> np.ndarray:
    """[..., width, heads × size] as [..., heads, width, size]."""
    w = np.asarray(w)
    require(w.shape[-1] % heads == 0, f"{heads} heads cannot share {w.shape[-1]} columns")
    return np.moveaxis(w.reshape(*w.shape[:-1], heads, -1), -2, -3)


def subspace_overlap(w: ArrayLike, heads: int) -> np.ndarray:
    """[..., heads, heads]: the mean squared cosine of the angles between two heads' subspaces.

    It is 0 for orthogonal heads, 1 for equal ones, and about size / width for random ones.
    """
    bases = np.linalg.qr(split_heads(np.asarray(w, float), heads))[0]
    cosines = np.einsum("...adi,...bdj->...abij", bases, bases, optimize=True)
    return (cosines**2).sum((-1, -2)) / bases.shape[-1]


class QKForm(NamedTuple):
    """The matrix M = Wq Wkᵀ of the logits x M yᵀ. It is not a metric."""

    eigenvalues: np.ndarray
    symmetric: np.ndarray
    antisymmetric: np.ndarray

    @property
    def symmetric_share(self) -> float:
        """The symmetric part's share of ‖M‖²: 1 if Wq = Wk, and about ½ if they are independent."""
        symmetric, antisymmetric = (np.sum(x**2) for x in self[1:])
        return float(symmetric / (symmetric + antisymmetric))


def qk_form(wq: ArrayLike, wk: ArrayLike) -> QKForm:
    """Of one head's two matrices, or of a whole layer's."""
    form = np.asarray(wq, float) @ np.asarray(wk, float).T
    return QKForm(np.linalg.eigvals(form), (form + form.T) / 2, (form - form.T) / 2)
