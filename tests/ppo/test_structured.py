"""Learning in composed spaces, under default settings unless a test says otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.spaces import Box, Dependent, Dict, Discrete, Each, Joint

KEY = jax.random.key(0)


class Match(rlx.Env):
    """Only the mask shows which first choice is legal, and the second must equal it."""

    action_space = Joint((4, 4))

    def reset(self, key):
        first = jax.random.randint(key, (), 0, 4)
        return first, rlx.TimeStep(jnp.zeros(2), self.make_mask(jnp.arange(4) == first))

    def make_mask(self, legal):
        return jnp.broadcast_to(legal[:, None], (4, 4))

    def compute_reward(self, action):
        return action[0] == action[1]

    def step(self, key, first, action):
        return first, self.reset(key)[1].replace(
            reward=self.compute_reward(action), terminated=True
        )


class Mixed(Match):
    """The optimal force depends on the discrete choice."""

    action_space = Dict(kind=Discrete(4), force=Box(-2, 2, ()))

    def make_mask(self, legal):
        return {"kind": legal}

    def compute_reward(self, action):
        return 1 - jnp.abs(action["force"] - (action["kind"] - 1.5))


def get_head_mask(mask, earlier):
    return jnp.full(3, mask.any()) if earlier else mask


class ManyUnits(rlx.Env):
    """Few of many units act, often none. Each must take its cue, and then repeat that choice."""

    action_space = Each(Dependent((3, 3), get_head_mask), 12)

    def reset(self, key):
        cue = jax.random.randint(key, (12,), -12, 3)
        obs = jax.nn.one_hot(cue, 3)
        return cue, rlx.TimeStep({"units": obs}, jnp.repeat(cue[:, None] >= 0, 3, 1))

    def step(self, key, cue, action):
        wrong = (cue >= 0) & ((action[:, 0] != cue) | (action[:, 1] != action[:, 0]))
        return cue, self.reset(key)[1].replace(reward=-wrong.sum(), terminated=True)


def train_and_evaluate(ppo):
    state, metrics = ppo.train(KEY)
    assert metrics["illegal_actions"].sum() == 0
    return rlx.evaluate(ppo.env, ppo.policy(state), KEY, 400, greedy=True).returns.mean()


def test_second_head_conditions_on_masked_first_choice():
    assert train_and_evaluate(rlx.PPO(Match())) == 1


def test_continuous_head_conditions_on_discrete_head():
    # At a constant rate the mean oscillates once the Gaussian is narrow.
    assert (
        train_and_evaluate(rlx.PPO(Mixed(), learning_rate_decay=1.0)) > 0.9
    )  # a policy that ignores the discrete choice gets 0


def test_each_unit_learns_its_cued_action():
    ppo = rlx.PPO(ManyUnits(), network=rlx.networks.Entities(rounds=0), total_steps=30_000)
    assert train_and_evaluate(ppo.replace(learning_rate=3e-3)) == 0


@pytest.mark.parametrize(
    ("env", "network"),
    [(ManyUnits(), rlx.networks.Recurrent(8, ())), (Mixed(), rlx.networks.MLP((8,)))],
)
def test_first_minibatch_has_probability_ratio_of_one(env, network):
    sizes = {"num_envs": 4, "rollout_length": 8, "num_epochs": 1, "num_minibatches": 1}
    ppo = rlx.PPO(env, network=network, clip_epsilon=1e-4, **sizes)
    state = ppo.init(KEY)
    rng = np.random.default_rng(0)
    perturbed = jax.tree.map(lambda x: np.float32(rng.normal(x, 0.1)), state.params)
    _, metrics = ppo.update(state.replace(params=perturbed))
    assert metrics["clip_fraction"] == 0
    assert abs(metrics["approx_kl"]) < 1e-6


def test_entropy_is_averaged_over_active_units():
    ppo = rlx.PPO(ManyUnits(), network=rlx.networks.MLP(()), num_epochs=1, learning_rate=0.0)
    np.testing.assert_allclose(ppo.update(ppo.init(KEY))[1]["entropy"], np.log(9), rtol=1e-3)
