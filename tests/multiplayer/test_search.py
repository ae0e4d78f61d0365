import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.networks import MLP
from rlx.policy.hidden_information import reseed_state
from tests.multiplayer.games import Offers, RockPaperScissors, init_policy
from tests.policy.helpers import make_random_policy
from tests.ppo.probes import FixedCritic, MaskedBandit, Nim

KEY = jax.random.key(0)


class Fork(rlx.Env):
    """Two infinite branches with zero reward. The observation is the index of the branch."""

    action_space = rlx.spaces.Discrete(2)
    hidden_information = False

    def reset(self, key):
        return 0, rlx.TimeStep(jnp.float32(0), jnp.ones(2, bool))

    def step(self, key, branch, action):
        branch = jnp.where(branch == 0, action + 1, branch)
        return branch, rlx.TimeStep(jnp.float32(branch), jnp.ones(2, bool))


class CoinGuess(rlx.Env):
    """A key in the state flips a coin. A correct guess has reward 1, and passing has 0.9."""

    action_space = rlx.spaces.MultiDiscrete((3, 2))
    flips_at_reset: bool = rlx.static(False)  # and omits the result from the observation

    def reset(self, key):
        state = jax.random.bernoulli(key) if self.flips_at_reset else key
        return state, rlx.TimeStep(jnp.zeros(1), (jnp.ones(3, bool), jnp.ones(2, bool)))

    def step(self, key, state, action):
        coin = state if self.flips_at_reset else jax.random.bernoulli(state)
        reward = jnp.where(action[0] == 2, 0.9, action[0] == coin) * action[1]
        return state, self.reset(key)[1].replace(reward=reward, terminated=True)


def test_search_finds_winning_nim_move_without_training():
    env, stones = Nim(), jnp.array([1, 2, 4, 5, 7])
    policy, (states, ts) = (
        make_random_policy(env, MLP((8,))),
        jax.vmap(env._observe)(stones, stones % 2),
    )
    # With random critic weights, 96 simulations give a wrong move for one seed in six.
    policy = policy.replace(params=jax.tree.map(np.zeros_like, policy.params))
    search = jax.jit(
        jax.vmap(lambda *inputs: rlx.search(env, policy, KEY, *inputs, simulations=96))
    )
    np.testing.assert_array_equal(search(states, ts) + 1, stones % 3)


def test_search_ignores_illegal_action_with_higher_reward():
    searcher = rlx.Searcher.of(MaskedBandit(), init_policy(MaskedBandit()), 8)
    result = rlx.evaluate(MaskedBandit(), searcher, KEY, 32, greedy=True)
    assert (result.returns == 1).all() and not result.illegal_actions.any()


def test_search_adds_potential_to_value():
    # The critic represents V − Φ, which is higher for the first branch. V is (0, 1, 2).
    def compute_potential(branch):
        return 3.0 * (branch == 2)

    policy = init_policy(Fork(), network=FixedCritic((0.0, 1.0, -1.0)), potential=compute_potential)
    assert rlx.search(Fork(), policy, KEY, *Fork().reset(KEY), 8) == 1


def test_search_cannot_read_prng_key_in_state():
    env, keys = CoinGuess(), jax.random.split(KEY, 200)
    policy = init_policy(env)
    actions = jax.jit(jax.vmap(lambda key: rlx.search(env, policy, KEY, *env.reset(key), 32)))(keys)
    assert (actions == actions[0]).all() and actions[0, 1] == 1


class Bandit(rlx.Env):
    """One step, in which only the action `state` has a reward."""

    action_space = rlx.spaces.Discrete(50)
    hidden_information = False

    def reset(self, key):
        return jnp.int32(0), rlx.TimeStep(jnp.ones(1), jnp.ones(50, bool))

    def step(self, key, state, action):
        return state, self.reset(key)[1].replace(reward=action == state, terminated=True)


@pytest.mark.parametrize("simulations", [50, 120])
def test_search_visits_every_action_with_enough_simulations(simulations):
    env, best_actions = Bandit(), jnp.arange(50)
    policy, ts = init_policy(env), env.reset(KEY)[1]
    actions = jax.vmap(lambda x: rlx.search(env, policy, KEY, x, ts, simulations))(best_actions)
    np.testing.assert_array_equal(actions, best_actions)


class ForkWithGoal(Fork):
    goal: int = 1
    potentials = property(lambda self: {"goal": self.is_at_goal})

    def is_at_goal(self, branch):
        return 1.0 * (branch == self.goal)


@pytest.mark.parametrize("potential", ["goal", ForkWithGoal().is_at_goal], ids=["name", "method"])
def test_search_uses_potential_of_searched_env(potential):
    policy = init_policy(ForkWithGoal(), network=FixedCritic((0.0, 0.0, 0.0)), potential=potential)
    for goal in (1, 2):
        env = ForkWithGoal(goal=goal)
        assert rlx.search(env, policy, KEY, *env.reset(KEY), 8) == goal - 1


def test_reseed_state_keeps_counter_with_key_in_name():
    state = {"keys_held": jnp.uint32(3), "key": jax.random.key_data(KEY)}
    result = reseed_state(state, jax.random.key(1))
    assert result["keys_held"] == 3 and (result["key"] != state["key"]).all()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (RockPaperScissors(), "hidden_information is True"),
        (CoinGuess(flips_at_reset=True), "gave different transitions"),
        (Offers(), "zero-sum"),
    ],
)
def test_search_rejects_hidden_information_and_general_sum(env, message):
    with pytest.raises(ValueError, match=message):
        rlx.search(env, make_random_policy(env, MLP(())), KEY, *env.reset(KEY), 4)


class PrivilegedFork(Fork):
    """Only `critic_obs` shows whether the branch is the goal."""

    goal: int = 1

    def reset(self, key):
        return 0, rlx.TimeStep(0.0, jnp.ones(2, bool), critic_obs=0.0)

    def step(self, key, branch, action):
        branch = super().step(key, branch, action)[0]
        return branch, self.reset(key)[1].replace(critic_obs=1.0 * (branch == self.goal))


class CriticObsAsValue(FixedCritic):
    def __call__(self, obs, space, critic_obs):
        return super().__call__(obs, space)[0], critic_obs


def test_search_passes_critic_obs_to_critic():
    policy = make_random_policy(PrivilegedFork(), CriticObsAsValue())
    policy = policy.replace(params=jax.tree.map(np.zeros_like, policy.params))
    for goal in (1, 2):
        env = PrivilegedFork(goal=goal)
        assert rlx.search(env, policy, KEY, *env.reset(KEY), 8) == goal - 1
