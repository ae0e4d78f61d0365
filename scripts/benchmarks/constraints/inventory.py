"""Compare the preset of `Inventory` with ordering rules that are tuned for the same cost limit."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

import rlx
from experiments.tables import print_header, print_row
from rlx_envs.inventory import Inventory

_TUNING_EPISODES, _TEST_EPISODES = 5000, 10_000
_FACTORS = np.linspace(0.5, 2.5, 21)
_BISECTION_STEPS = 14


def tune_rule(env: Inventory, rule: Callable[..., Array], limit: float) -> tuple[float, float]:
    """Return the cheapest factor of `rule`, with the offset at which it just meets `limit`."""

    @jax.jit
    @jax.vmap
    def evaluate_rule(factor: Array, offset: Array) -> tuple[Array, Array]:
        agent = Partial(rule, factor=factor, offset=offset)
        result = rlx.evaluate(env, agent, jax.random.key(1), _TUNING_EPISODES)
        return result.returns.mean(), result.counters["lost_sales"].mean()

    low, high = (jnp.full(len(_FACTORS), sign * 2 * env.capacity) for sign in (-1, 1))
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_met = evaluate_rule(_FACTORS, middle)[1] <= limit
        low, high = jnp.where(is_met, low, middle), jnp.where(is_met, middle, high)
    returns, lost_sales = evaluate_rule(_FACTORS, high)
    best = jnp.where(lost_sales <= limit, returns, -jnp.inf).argmax()
    return float(_FACTORS[best]), float(high[best])


def main(seeds: int = 3) -> None:
    """Print the cost and the lost sales of each rule and of each seed, on the same test episodes.

    Args:
        seeds: The number of policies to train.
    """
    env = Inventory()
    ppo = rlx.PPO(env, **env.preset)

    def print_result(label: str, agent: rlx.Policy | Partial) -> None:
        result = rlx.evaluate(env, agent, jax.random.key(2), _TEST_EPISODES)
        means = -result.returns, result.counters["lost_sales"], result.counters["waste"]
        print_row(label, *(f"{x.mean():.1f}" for x in means), int(result.illegal_actions.sum()))

    print_header("agent", "cost", "lost sales", "waste", "illegal")
    for name, rule in env.named_players.items():
        factor, offset = tune_rule(env, rule, env.preset["cost_limits"]["lost_sales"])
        agent = Partial(rule, factor=factor, offset=offset)
        print_result(f"{name}, factor {factor:.1f}, offset {offset:.1f}", agent)
    for seed in range(seeds):
        print_result(f"rlx, seed {seed}", ppo.policy(ppo.train(jax.random.key(seed))[0]))
