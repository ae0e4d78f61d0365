import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import LogWrapper

import rlx
from rlx.adapters import adapt, to_gymnax
from tests.adapters.helpers import KEY, make_tiny_ppo, play_random_episodes


@struct.dataclass
class State(environment.EnvState):
    position: int


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 3
    goal: int = 3


class Walk(environment.Environment):
    """A walk on the integers, with left illegal at 0. The reward has an integer dtype."""

    default_params = Params()
    potentials = {"position": lambda state: state.position}  # noqa: RUF012

    def reset_env(self, key, params):
        return jnp.zeros(1), State(time=0, position=0)

    def step_env(self, key, state, action, params):
        state = State(time=state.time + 1, position=state.position + 2 * action - 1)
        done, info = self.is_terminal(state, params), {"illegal": state.position < 0}
        return state.position * jnp.ones(1), state, jnp.int32(done), done, info

    def is_terminated(self, state, params):
        return state.position == params.goal

    def action_mask(self, state, params):
        return jnp.array([state.position > 0, True])

    def action_space(self, params):
        return spaces.Discrete(2)


class LegacyWalk(Walk):
    def is_terminal(self, state, params):
        return (state.position == params.goal) | (state.time >= params.max_steps_in_episode)


class Unmasked(environment.Environment):
    default_params, action_space = Params(), Walk.action_space
    reset_env, step_env, is_terminated = Walk.reset_env, Walk.step_env, Walk.is_terminated


def step_with_mask(self, key, state, action, params):
    return *Walk.step_env(self, key, state, action, params)[:4], {"mask": jnp.ones(2, bool)}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"action_masks": Walk.action_mask}, "action_masks looks like an action mask"),
        ({"get_legal_actions": Walk.action_mask}, r"define action_mask\(state, params\)"),
        ({"step_env": step_with_mask}, "info.mask looks like"),
        ({"num_players": 2}, "num_players = 2"),
    ],
)
def test_adapt_rejects_misnamed_mask_and_second_player(members, message):
    with pytest.raises(ValueError, match=message):
        adapt(type("Variant", (Unmasked,), members))


def test_adapter_reports_mask_source_and_native_inputs():
    assert adapt(Walk).mask_source == "action_mask(state, params)"
    assert adapt(Unmasked).mask_source is None and adapt(Unmasked).native_inputs is None
    lake = rlx.make("gymnax:FrozenLake-misc")
    obs, mask = lake.native_inputs
    assert (obs.shape, obs.dtype, mask.shape, mask.dtype) == ((), jnp.int32, (4,), bool)
    assert lake.obs_categories == {"": ((16,), (0,), ())}


def play_actions(env, actions):
    state, ts = env.reset(KEY)
    for action in actions:
        state, ts = env.step(KEY, state, jnp.int32(action))
    return state, ts


def test_step_matches_gymnax_including_final_step():
    env, (library_env, params) = rlx.make("gymnax:CartPole-v1"), gymnax.make("CartPole-v1")
    (state, ts), (_, expected_state) = env.reset(KEY), library_env.reset(KEY, params)
    step = jax.jit(env.step)
    while not ts.done:
        state, ts = step(KEY, state, jnp.int32(1))
        _, expected_state, reward, terminated, _, info = library_env.step(
            KEY, expected_state, 1, params
        )
        np.testing.assert_allclose(ts.obs, info["final_observation"], atol=1e-6)
        assert (ts.reward, ts.terminated) == (reward, terminated)
    assert expected_state.time == 0 and state.time > 5
    assert abs(state.theta) > params.theta_threshold_radians


@pytest.mark.parametrize("source", [Walk, LegacyWalk])
def test_time_limit_truncates_without_terminating(source):
    _, timed_out = play_actions(adapt(source), [1, 0, 1])
    assert timed_out.truncated and not timed_out.terminated
    _, at_goal = play_actions(adapt(source), [1, 1, 1])
    assert at_goal.terminated and at_goal.reward.dtype == jnp.float32


def test_adapter_forwards_mask_potential_and_illegal_flag():
    env = adapt(Walk())
    assert play_actions(env, [1])[1].mask.tolist() == [True, True]
    assert play_actions(env, [1, 0])[1].mask.tolist() == [False, True]
    assert (
        play_actions(env, [0])[1].info["illegal"] and not play_actions(env, [1])[1].info["illegal"]
    )
    assert env.potentials["position"](play_actions(env, [1, 1])[0]) == 2


def test_adapt_rejects_wrapper_and_overridden_step():
    class Scaled(Walk):
        def step(self, *args):
            return super().step(*args)

    with pytest.raises(ValueError, match="LogWrapper is a gymnax wrapper"):
        adapt(LogWrapper(Walk()))
    with pytest.raises(ValueError, match="overrides `step`"):
        adapt(Scaled)
    assert rlx.make("gymnax:DeepSea-bsuite", size=4).params.max_steps_in_episode == 4


def test_adapt_rejects_inherited_time_limit():
    class WithoutTimeLimit(Walk):
        default_params = environment.EnvParams()
        action_mask = property()

    with pytest.raises(ValueError, match="sets no max_steps_in_episode"):
        adapt(WithoutTimeLimit)
    assert adapt(WithoutTimeLimit, max_steps_in_episode=1).params.max_steps_in_episode == 1


def test_discrete_observation_is_one_hot_encoded():
    _, ts = play_actions(rlx.make("gymnax:FrozenLake-misc", is_slippery=False), [2])
    assert ts.obs.tolist() == [position == 1 for position in range(16)]


@pytest.mark.parametrize(
    ("name", "env_args"),
    [
        ("gymnax:FourRooms-misc", {"goal_fixed": [8, 9]}),
        ("pgx:tic_tac_toe", {}),
        ("jumanji:Snake-v1", {"num_rows": 5}),
        ("gymnasium:FrozenLake-v1", {"desc": ["SF", "FG"]}),
    ],
)
def test_equal_adapters_compile_once(name, env_args):
    traces = []
    trace_env = jax.jit(lambda env: traces.append(env.action_space))
    trace_env(rlx.make(name, **env_args))
    trace_env(rlx.make(name, **env_args))
    assert len(traces) == 1


def test_constructor_arguments_change_observation_shape():
    shapes = [rlx.make("gymnax:Catch-bsuite", rows=n).reset(KEY)[1].obs.shape for n in (4, 6)]
    assert shapes == [(4, 5), (6, 5)]


def test_swept_action_bound_clips_per_trial():
    def get_speed(torque):
        env = rlx.make("gymnax:Pendulum-v1", g=0.0, max_torque=torque)
        state = env.reset(KEY)[0].replace(theta_dot=0.0)
        return env.step(KEY, state, env.action_space.to_action((jnp.array([9.0]),)))[0].theta_dot

    speeds = jax.jit(jax.vmap(get_speed))(jnp.array([1.0, 4.0]))
    np.testing.assert_allclose(speeds, [3 * 1 * 0.05, 3 * 4 * 0.05], rtol=1e-5)


def test_ppo_trains_with_continuous_actions():
    ppo = make_tiny_ppo(rlx.make("gymnax:Pendulum-v1", max_steps_in_episode=8))
    _, metrics = ppo.train(KEY)
    assert metrics["episode_length"].tolist() == [8, 8]


class Count(rlx.Env):
    """Two heads add to a total for three steps. The initial state contains Python integers."""

    step_reward: float = 1.0
    action_space = rlx.spaces.MultiDiscrete((2, 3))

    def make_time_step(self, total, time, **outcome):
        mask = jnp.array([True, time == 0]), jnp.ones(3, bool)
        return (total, time), rlx.TimeStep({"total": total}, mask, **outcome)

    def reset(self, key):
        return self.make_time_step(0, 0)

    def step(self, key, state, action):
        total, time = state[0] + action.sum() / 2, state[1] + 1
        return self.make_time_step(total, time, reward=self.step_reward, truncated=time == 3)


def test_to_gymnax_steps_and_resets_like_gymnax():
    env, params = to_gymnax(Count())
    obs, state = env.reset(KEY, params)
    assert env.observation_space(params).contains(obs)
    params, records = params.replace(env=Count(step_reward=2.0)), []
    for _ in range(3):
        obs, state, reward, terminated, truncated, info = env.step(KEY, state, (0, 2), params)
        records.append((obs["total"], truncated, env.action_mask(state, params)[0][1]))
    assert records == [(1, False, False), (2, False, False), (0, True, True)]
    assert (info["final_observation"]["total"], reward, terminated) == (3, 2, False)
    assert [head.n for head in env.action_space(params).spaces] == [2, 3]


class PrivilegedCount(Count):
    def make_time_step(self, total, time, **outcome):
        return super().make_time_step(total, time, critic_obs={"remaining": 3 - time}, **outcome)


def test_to_gymnax_keeps_critic_obs_in_state_across_resets():
    env, params = to_gymnax(PrivilegedCount())
    obs, state = env.reset(KEY, params)
    remaining = [state.critic_obs["remaining"]]
    for _ in range(3):
        obs, state, *_ = env.step(KEY, state, (0, 2), params)
        remaining.append(state.critic_obs["remaining"])
    assert remaining == [3, 2, 1, 3]
    assert obs.keys() == env.observation_space(params).spaces.keys() == {"total"}


def test_to_gymnax_round_trip_preserves_trajectories():
    round_trip = adapt(to_gymnax(Count())[0])
    actual, expected = (play_random_episodes(env, 4, 3)[1:] for env in (round_trip, Count()))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_to_gymnax_rejects_multiplayer_env():
    with pytest.raises(ValueError, match=r"single-player.*num_players=2"):
        to_gymnax(rlx.make("pgx:tic_tac_toe"))
