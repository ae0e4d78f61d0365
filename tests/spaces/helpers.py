import jax
import jax.numpy as jnp


def score_actions(space, logits, decision):
    """Return the log-probability of whole actions, which is -inf if illegal, and the entropy."""
    log_prob, entropy = space.score_decision(logits, decision)
    return jnp.where(decision.illegal, -jnp.inf, log_prob.sum(-1)), entropy.sum(-1)


def call_jitted(function, *arguments):
    """Call `function` as one compiled program, which is faster than compiling each operation."""
    return jax.jit(function)(*arguments)
