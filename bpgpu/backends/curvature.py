"""The damped linear system of a Levenberg-Marquardt step."""

from abc import ABC, abstractmethod

import numpy as np

from bpgpu.network.activations import Floats


class Curvature(ABC):
    """A positive semidefinite matrix A, in float64. Vectors are on the host."""

    diagonal: Floats

    @abstractmethod
    def factorize(self, damping: Floats) -> bool:
        """Factorize A + diag(damping), and return whether it is positive definite."""

    @abstractmethod
    def solve(self, vector: Floats) -> Floats:
        """Solve the last factorized system for the right-hand side `vector`."""

    @abstractmethod
    def compute_inverse_diagonal(self) -> Floats:
        """Return the diagonal of the inverse of the last factorized matrix.

        This may overwrite the factorization.
        """


class HostCurvature(Curvature):
    """The LAPACK implementation of `Curvature`.

    It takes ownership of `matrix`, which holds the lower triangle of A in Fortran order.
    """

    def __init__(self, matrix: Floats) -> None:
        self._matrix, self.diagonal = matrix, matrix.diagonal().copy()
        self._factor = matrix

    def factorize(self, damping: Floats) -> bool:
        from scipy.linalg.lapack import dpotrf

        np.fill_diagonal(self._matrix, self.diagonal + damping)
        self._factor = self._matrix  # Frees the previous factor before the next is allocated.
        self._factor, is_singular = dpotrf(self._matrix, lower=1, clean=0)
        return not is_singular

    def solve(self, vector: Floats) -> Floats:
        from scipy.linalg.blas import dtrsv

        return dtrsv(self._factor, dtrsv(self._factor, vector, lower=1), lower=1, trans=1)

    def compute_inverse_diagonal(self) -> Floats:
        from scipy.linalg.lapack import dtrtri

        inverse = dtrtri(self._factor, lower=1, overwrite_c=1)[0]
        return np.einsum("ij,ij->j", inverse, inverse)
