"""Minimal environments, each of which isolates one possible bug in the trainer."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import rlx
from rlx.player_axis import select_player


class ScriptedEnv(rlx.Env):
    """Replays fixed arrays for any action. The state and the observation are the time."""

    rewards: jax.Array  # [L]
    masks: jax.Array  # [L + 1, 2]
    players: jax.Array  # [L + 1]
    terminates: bool
    truncates: bool
    duration: float
    num_players: int = rlx.static(1)

    @property
    def action_space(self):
        return rlx.spaces.Discrete(2)

    def reset(self, key):
        return 0, rlx.TimeStep(0.0, self.masks[0])  # Python numbers, to test the casts

    def step(self, key, time, action):
        is_last = time + 1 == len(self.rewards)
        return time + 1, rlx.TimeStep(
            jnp.float32(time + 1),
            self.masks[time + 1],
            self.rewards[time],
            is_last & self.terminates,
            is_last & self.truncates,
            player=self.players[time + 1],
            duration=self.duration,
        )


def make_scripted_env(rewards, end="terminated", masks=None, players=None, duration=1.0):
    state_count = len(rewards) + 1
    return ScriptedEnv(
        jnp.array(rewards, jnp.float32),
        jnp.ones((state_count, 2), bool) if masks is None else jnp.array(masks, bool),
        jnp.zeros(state_count, jnp.int32) if players is None else jnp.array(players),
        jnp.array(end != "truncated"),
        jnp.array(end != "terminated"),
        duration,
        1 if players is None else 2,
    )


def make_table_potential(*values):
    """Return a potential that indexes `values` by the time."""
    return jax.tree_util.Partial(jnp.take, jnp.array(values, jnp.float32))


class FixedCritic(nn.Module):
    """A uniform policy, with a critic that indexes `values` by the time."""

    values: tuple = (0.0,)

    @nn.compact
    def __call__(self, obs, space):
        logits = self.param("logits", nn.initializers.zeros, (space.num_logits,))
        value = jnp.take(jnp.array(self.values, jnp.float32), obs.astype(int), mode="clip")
        return jnp.tile(logits, (len(obs), 1)), value


def make_scripted_ppo(env, length, **settings):
    defaults = {"network": FixedCritic(), "normalize_reward": False, "num_epochs": 1}
    return rlx.PPO(env, num_envs=1, rollout_length=length, num_minibatches=1, **defaults | settings)


def collect_first_batch(ppo):
    """Return the rollout, the acting players' rewards and the batch of the first update."""
    state = ppo.init(jax.random.key(0))
    rollout = rlx.ppo.update.collect_samples(ppo, state)[2]
    rewards, _, batch = rlx.ppo.update.prepare_batch(ppo, state, rollout)
    selected = jax.tree.map(
        lambda x: select_player(x, rollout.turns.player), (rewards.task, rewards.shaping)
    )
    return rollout, rewards._replace(task=selected[0], shaping=selected[1]), batch


class MaskedBandit(rlx.Env):
    """One step. A cue marks the best of three legal actions; the illegal one has more reward."""

    prize: float = 1.0

    @property
    def action_space(self):
        return rlx.spaces.Discrete(4)

    def _observe(self, cue):
        obs = {"cue": 100.0 + jax.nn.one_hot(cue, 4), "on": jnp.array(True)}
        return rlx.TimeStep(obs, jnp.arange(4) != (cue + 1) % 4)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 4)
        return cue, self._observe(cue)

    def step(self, key, cue, action):
        reward = self.prize * (action == cue) + 2.0 * (action == (cue + 1) % 4)
        return cue, self._observe(cue).replace(reward=reward, terminated=True)


def make_bandit_ppo(env=None, **settings):
    defaults = {"total_steps": 8192, "num_envs": 32, "rollout_length": 8, "learning_rate": 1e-2}
    defaults |= {"normalize_obs": True, "network": rlx.networks.MLP(hidden=(16,))}
    return rlx.PPO(env or MaskedBandit(), **defaults | settings)


class Recall(rlx.Env):
    """Only the first observation has the cue. Before the last of five steps, only 0 is legal."""

    @property
    def action_space(self):
        return rlx.spaces.Discrete(4)

    def _observe(self, cue, time):
        mask = (jnp.arange(4) == 0) != (time == 4)
        return rlx.TimeStep(jnp.append(jax.nn.one_hot(cue, 4) * (time == 0), time / 4), mask)

    def reset(self, key):
        cue = jax.random.randint(key, (), 1, 4)
        return (cue, 0), self._observe(cue, 0)

    def step(self, key, state, action):
        cue, time = state
        ts = self._observe(cue, time + 1)
        return (cue, time + 1), ts.replace(reward=action == cue, terminated=time == 4)


class Countdown(rlx.Env):
    """Gives reward 1 for 1 or 200 steps, with equal probability. The state is the count."""

    @property
    def action_space(self):
        return rlx.spaces.Discrete(1)

    def reset(self, key):
        remaining = jnp.where(jax.random.bernoulli(key), 1, 200)
        return remaining, rlx.TimeStep(jnp.float32(remaining), jnp.ones(1, bool))

    def step(self, key, remaining, action):
        return remaining - 1, rlx.TimeStep(
            jnp.float32(remaining - 1), jnp.ones(1, bool), 1.0, remaining == 1
        )


class Nim(rlx.Env):
    """Take one or two of seven stones; whoever takes the last wins. The first player can win."""

    @property
    def action_space(self):
        return rlx.spaces.Discrete(2)

    @property
    def num_players(self):
        return 2

    def _observe(self, stones, player):
        ts = rlx.TimeStep(jax.nn.one_hot(stones, 8), jnp.arange(2) < stones, player=player)
        return (stones, player), ts.replace(reward=stones == 0, terminated=stones == 0)

    def reset(self, key):
        return self._observe(7, 0)

    def step(self, key, state, action):
        return self._observe(state[0] - action - 1, 1 - state[1])
