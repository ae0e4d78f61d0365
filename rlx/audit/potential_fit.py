"""The least-squares fit of a potential to a bonus, and the test of whether the fit is exact."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from rlx.tabular.linear import make_linear_solver
from rlx.tabular.mdp import MDP


def fit_potential(mdp: MDP, bonus: np.ndarray, rtol: float) -> tuple[np.ndarray, bool, np.ndarray]:
    """Minimize Σ (γ Φ(s') − Φ(s) − F)² over the possible transitions, where F is `bonus` [S, A, K].

    Returns:
        Φ [S], whether it reproduces `bonus` up to rounding, and the tolerance [S, A, K] for that.
    """
    possible, scale = mdp.probs > 0, np.abs(bonus).max() or 1.0
    target, potential = bonus[possible] / scale, np.zeros(len(bonus))
    tolerance_table = np.zeros(bonus.shape)
    if not target.any():
        return potential, True, tolerance_table
    matrix, is_free = _build_shaping_matrix(mdp)
    potential[is_free] = _solve_least_squares(matrix, target)
    residual = target - matrix @ potential[is_free]

    # The rounding error is proportional to the operands of the bonus, not to their difference.
    state, _, next_state = mdp.transitions
    magnitude = np.abs(potential[state]) + mdp.gamma * np.abs(potential[next_state]) + abs(target)
    magnitude = np.maximum(magnitude, max(np.median(magnitude), 1e-4 * magnitude.max()))
    # As γ approaches 1, even an invalid bonus gets a large Φ, so the tolerance needs a limit.
    tolerance = np.minimum(rtol * magnitude, max(rtol, 0.01))
    is_exact = np.abs(residual).max() <= tolerance.max()
    if is_exact:
        # The fit distributes the rounding error of large potentials to small ones. Refit with
        # weights to undo that.
        weighted, error = sparse.diags_array(1 / tolerance) @ matrix, residual / tolerance
        error -= weighted @ _solve_least_squares(weighted, error)
        # An error on a long cycle is distributed too, but remains visible in the sum of squares.
        degrees_of_freedom = max(len(target) - is_free.sum(), 1)
        is_exact = np.abs(error).max() <= 1 and error @ error <= degrees_of_freedom
    tolerance_table[possible] = scale * tolerance
    return scale * potential, bool(is_exact), tolerance_table


def _build_shaping_matrix(mdp: MDP) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the linear map from the free entries of Φ to the shaping terms, and their mask [S]."""
    state, _, next_state = mdp.transitions
    is_free, identity = ~mdp.terminal, sparse.eye_array(len(mdp.terminal), format="csr")
    sources, targets = identity[state], identity[next_state]
    if mdp.gamma == 1:
        # In a component without a terminal state, Φ is unique up to a constant: fix one entry.
        _, component = csgraph.connected_components(sources.T @ targets, directed=False)
        labels, first_states = np.unique(component, return_index=True)
        is_free[first_states[~np.isin(labels, component[mdp.terminal])]] = False
    return (mdp.gamma * targets - sources)[:, np.flatnonzero(is_free)], is_free


def _solve_least_squares(matrix: sparse.csr_array, target: np.ndarray) -> np.ndarray:
    gram = matrix.T @ matrix
    # The ridge term keeps γ = 1 − 1e-9 solvable. Iterative refinement removes its bias, and
    # recovers the precision that the normal equations lose.
    solve_system = make_linear_solver(gram + sparse.diags_array(1e-15 * gram.diagonal()))
    x = np.zeros(matrix.shape[1])
    for _ in range(3):
        x += solve_system(matrix.T @ (target - matrix @ x))
    return x
