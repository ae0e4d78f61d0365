"""A solver for sparse linear systems that reaches machine precision for any sparsity pattern."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

_MAX_DIRECT_WIDTH = 1000
_MAX_ITERATIONS = 300


def make_linear_solver(matrix: sparse.sparray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from `b` [n] to the solution `x` [n] of `matrix @ x = b`.

    LU factorization suits grids and chains, on which iteration converges slowly. On a rapidly
    mixing graph the factors have up to n² entries and iteration is fast, so it is tried first.
    """
    matrix = sparse.csr_array(matrix)
    size = matrix.shape[0]
    is_large = size > _MAX_DIRECT_WIDTH and matrix.nnz > 2 * size
    use_iteration = is_large and _compute_level_width(matrix) > _MAX_DIRECT_WIDTH
    get_factors = cache(lambda: linalg.splu(matrix.tocsc()))

    def solve_system(b: np.ndarray) -> np.ndarray:
        nonlocal use_iteration
        if not b.any():
            return np.zeros(size)
        if use_iteration and (x := _run_iterative_solver(matrix, b)) is not None:
            return x
        use_iteration = False
        return get_factors().solve(b)

    return solve_system


def _compute_level_width(matrix: sparse.csr_array) -> int:
    """Return the size of the largest breadth-first level, which bounds the dense blocks of LU."""
    graph = sparse.csr_matrix(abs(matrix))
    _, component = csgraph.connected_components(graph, directed=False)
    _, roots = np.unique(component, return_index=True)
    levels = csgraph.dijkstra(graph, directed=False, indices=roots, unweighted=True, min_only=True)
    return int(np.bincount(levels.astype(int)).max())


@np.errstate(all="ignore")  # divergence is detected from the residual
def _run_iterative_solver(matrix: sparse.csr_array, b: np.ndarray) -> np.ndarray | None:
    """Solve `matrix @ x = b` by BiCGSTAB. Return None unless it reaches machine precision."""
    jacobi = sparse.diags_array(1 / matrix.diagonal())
    x, residual = np.zeros(len(b)), b
    # Restart once, because the residual that the method tracks drifts from the true residual.
    for _ in range(2):
        if scale := np.abs(residual).max():
            step, _ = linalg.bicgstab(
                matrix, residual / scale, rtol=1e-9, maxiter=_MAX_ITERATIONS, M=jacobi
            )
            x += scale * step
            residual = b - matrix @ x
            if not np.abs(residual).max() < 1e-3 * scale + 1e-14 * (abs(matrix) @ np.abs(x)).max():
                return None
    return x if np.abs(residual).max() <= 1e-14 * (abs(matrix) @ np.abs(x)).max() else None
