"""Compare unshaped training with training on misleading potentials that read hidden state.

python scripts/misleading_potentials.py
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import rlx
from experiments.tables import print_table
from rlx_envs.grid import GridState, GridWorld


class TaskState(NamedTuple):
    """The state of `Quiz` and `Corridor`. Only `position` is observed."""

    position: Array  # the correct answer, or the current cell
    time: Array
    decoy_count: Array  # how often the agent took the bad action that the potential favors
    bonus: Array  # a random reward per step, constant within an episode


class Quiz(rlx.Env):
    """Thirty questions. The reward is 1 for a correct answer, plus `bonus`. Action 3 skips one."""

    action_space = rlx.spaces.Discrete(4)

    def _sample_question(
        self, key: Array, state: TaskState, reward: ArrayLike
    ) -> tuple[TaskState, rlx.TimeStep]:
        state = state._replace(position=jax.random.randint(key, (), 0, 3))
        obs = jax.nn.one_hot(state.position, 3)
        return state, rlx.TimeStep(obs, jnp.ones(4, bool), reward, terminated=state.time == 30)

    def reset(self, key: Array) -> tuple[TaskState, rlx.TimeStep]:
        question_key, bonus_key = jax.random.split(key)
        zero, bonus = jnp.int32(0), 1.0 * jax.random.bernoulli(bonus_key)
        return self._sample_question(question_key, TaskState(zero, zero, zero, bonus), 0.0)

    def step(self, key: Array, state: TaskState, action: Array) -> tuple[TaskState, rlx.TimeStep]:
        reward = (action == state.position) + state.bonus
        state = state._replace(time=state.time + 1, decoy_count=state.decoy_count + (action == 3))
        return self._sample_question(key, state, reward)


class Corridor(rlx.Env):
    """Eight cells, with a reward of 1 at the right end. Episodes are truncated after 60 steps."""

    action_space = rlx.spaces.Discrete(2)

    def _make_time_step(self, state: TaskState) -> rlx.TimeStep:
        obs, at_goal = jax.nn.one_hot(state.position, 8), state.position == 7
        return rlx.TimeStep(obs, jnp.ones(2, bool), 1.0 * at_goal, at_goal, state.time == 60)

    def reset(self, key: Array) -> tuple[TaskState, rlx.TimeStep]:
        state = TaskState(*jnp.zeros(4, jnp.int32))
        return state, self._make_time_step(state)

    def step(self, key: Array, state: TaskState, action: Array) -> tuple[TaskState, rlx.TimeStep]:
        position = jnp.maximum(state.position + 2 * action - 1, 0)
        state = TaskState(position, state.time + 1, state.decoy_count + 1 - action, state.bonus)
        return state, self._make_time_step(state)


def compute_quiz_potential(state: TaskState) -> Array:
    """Return the exact remaining bonus, plus a misleading 3 for each skipped question."""
    return 3.0 * state.decoy_count + state.bonus * (30 - state.time)


def compute_grid_potential(state: GridState) -> Array:
    """Return a potential that grows with the distance to the goal and the unobserved time."""
    return 0.1 * state.time * (state.position[0] - state.position[1] + 9)


TASKS = {
    "quiz: 3 for each skip, plus the remaining bonus": (Quiz(), compute_quiz_potential),
    "quiz: 300 for each skip": (Quiz(), lambda state: 300.0 * state.decoy_count),
    "corridor: 0.2 for each step to the left": (Corridor(), lambda state: 0.2 * state.decoy_count),
    "10x10 grid: time × distance": (GridWorld(10), compute_grid_potential),
}


@jax.jit
def compute_final_returns(ppo: rlx.PPO, keys: Array) -> Array:
    """Train with each of `keys`, and return the mean returns on the same 1,000 episodes, [N]."""

    def train_and_evaluate(key: Array) -> Array:
        policy = ppo.policy(ppo.train(key)[0])
        return rlx.evaluate(ppo.env, policy, jax.random.key(0), 1000).returns.mean()

    return jax.vmap(train_and_evaluate)(keys)


def main(seeds: int = 8, total_steps: int = 600_000, seed: int = 0) -> None:
    """Print how many shaped runs end at most 3% below the mean unshaped return.

    Args:
        seeds: The number of runs of each configuration.
        total_steps: The number of environment steps of each run.
        seed: The seed from which the keys of the runs are derived.
    """
    keys, rows = jax.random.split(jax.random.key(seed), seeds), []
    for name, (env, potential) in TASKS.items():
        ppo = rlx.PPO(env, potential=potential, **env.preset).replace(total_steps=total_steps)
        unshaped = float(compute_final_returns(ppo.replace(shaping_scale=0.0), keys).mean())
        rows.append([name, f"{unshaped:.4g}"])
        for trainer in (ppo, ppo.replace(shaping_span=np.inf)):
            returns = np.asarray(compute_final_returns(trainer, keys))
            success_count = (returns >= unshaped - 0.03 * abs(unshaped)).sum()
            rows[-1].append(f"{success_count} of {seeds}; minimum {returns.min():.4g}")
    print_table(["task and potential", "unshaped", "default", "shaping_span=inf"], rows)
