from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.extensions import GroupBaseline
from rlx.ppo.update import collect_samples, prepare_batch

KEY = jax.random.key(0)
GROUP_SIZE, NUM_ENVS, LENGTH, UPDATE_COUNT = 4, 8, 12, 40


class RandomLengthEnv(rlx.Env):
    """The observation identifies the instance. The reward is random, as is the episode length."""

    num_players: int = rlx.static(1)
    action_space = rlx.spaces.Discrete(2)

    def reset(self, key):
        instance = jax.random.uniform(key, (2,))
        return (instance, 0), rlx.TimeStep(instance, jnp.ones(2, bool))

    def step(self, key, state, action):
        (instance, time), (reward, draw) = state, jax.random.uniform(key, (2,))
        player = (time + 1) % self.num_players
        ts = rlx.TimeStep(instance, jnp.ones(2, bool), reward, draw < 0.25, player=player)
        return (instance, time + 1), ts


@pytest.fixture(scope="module", params=[1, 2], ids=["single-player", "zero-sum"])
def updates(request):
    """The rollouts of consecutive updates, with the batches before and after the extension."""
    extension, env = GroupBaseline(GROUP_SIZE), RandomLengthEnv(request.param)
    sizes = {"num_envs": NUM_ENVS, "rollout_length": LENGTH, "network": rlx.networks.MLP(())}
    ppo = rlx.PPO(env, extensions=[extension], normalize_reward=False, **sizes)

    def collect_update(state, _):
        _, runner, rollout = collect_samples(ppo, state)
        batch = prepare_batch(ppo, state, rollout)[2]
        result = extension.process_batch(None, ppo.policy(state), rollout, batch)[1]
        state = state.replace(runner=runner, key=state.key + 1, update=state.update + 1)
        return state, (rollout, batch.advantage, result.advantage)

    collect = jax.jit(lambda: jax.lax.scan(collect_update, ppo.init(KEY), length=UPDATE_COUNT)[1])
    results = jax.device_get(collect())
    return [jax.tree.map(lambda x: x[index], results) for index in range(UPDATE_COUNT)]  # noqa: B023


def test_advantage_is_return_minus_mean_of_other_episodes_on_instance(updates):
    for rollout, gae_advantage, advantage in updates:
        sign, expected = 1 - 2 * rollout.turns.player, gae_advantage.copy()
        episodes = defaultdict(list)
        for env in range(NUM_ENVS):
            ends = np.flatnonzero(rollout.done[:, env])
            for start, end in zip([0, *ends + 1], ends, strict=False):
                steps = np.s_[start : end + 1, env]
                total = (sign * rollout.reward)[steps].sum()
                episodes[tuple(rollout.obs[start, env])].append((steps, total))
        for peers in episodes.values():
            for steps, total in peers if len(peers) > 1 else ():
                baseline = (sum(x for _, x in peers) - total) / (len(peers) - 1)
                expected[steps] = sign[steps] * (total - baseline)
        np.testing.assert_allclose(advantage, expected, atol=1e-5)


def test_groups_share_instances_and_stay_synchronized(updates):
    groups, counts = defaultdict(set), defaultdict(int)
    for rollout, *_ in updates:
        for time, env in np.argwhere(rollout.first):
            groups[instance := tuple(rollout.obs[time, env])].add(env // GROUP_SIZE)
            counts[instance] += 1
    assert all(len(indices) == 1 for indices in groups.values())
    assert max(counts.values()) == GROUP_SIZE
    assert np.mean([gae != advantage for _, gae, advantage in updates[-10:]]) > 0.4


def test_host_environment_is_rejected():
    with pytest.raises(ValueError, match="needs a JAX environment"):
        rlx.PPO(rlx.make("gymnasium:CartPole-v1"), extensions=[GroupBaseline()])


def test_group_size_below_two_is_rejected():
    with pytest.raises(ValueError, match="group_size must be an integer from 2"):
        rlx.PPO(RandomLengthEnv(), extensions=[GroupBaseline(1)])
