from functools import partial

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from jumanji import specs, types
from jumanji.environments import Minesweeper
from jumanji.environments.logic.minesweeper.generator import UniformSamplingGenerator
from jumanji.wrappers import AutoResetWrapper

import rlx
from rlx.adapters import adapt
from rlx.spaces import Box, Discrete, Joint, MultiDiscrete
from tests.adapters.helpers import KEY, make_tiny_ppo, play_random_episodes


class Pair(jumanji.Environment):
    """Two agents whose reward equals their action. An integer mask allows one action each."""

    action_spec = specs.MultiDiscreteArray(jnp.array([3, 3]))
    observation_spec = None

    def get_observation(self, time):
        return {"time": time, "action_mask": jnp.array([[0, 1, 0], [0, 0, 1]])}

    def reset(self, key):
        return jnp.int32(0), types.restart(self.get_observation(jnp.int32(0)), shape=2)

    def step(self, time, action):
        outputs = 1.0 * action, self.get_observation(time + 1)
        branches = (partial(branch, shape=2) for branch in (types.truncation, types.transition))
        return time + 1, jax.lax.cond(time == 1, *branches, *outputs)


def make_minesweeper(size):
    return Minesweeper(UniformSamplingGenerator(size, size, 1))


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("Knapsack-v1", Discrete(50)),
        ("Tetris-v0", Joint((4, 10))),
        ("JobShop-v0", MultiDiscrete((21,) * 10)),
        ("MultiCVRP-v0", MultiDiscrete((21, 21))),
        ("RubiksCube-v0", MultiDiscrete((6, 1, 3))),
        ("SearchAndRescue-v0", Box(-1, 1, (2, 2))),
    ],
)
def test_action_space_is_inferred_from_spec_and_mask(name, space):
    assert rlx.make(f"jumanji:{name}").action_space == space


def test_two_by_two_mask_requires_mask_kind():
    with pytest.raises(ValueError, match="mask_kind"):
        adapt(make_minesweeper(2))
    assert adapt(make_minesweeper(2), mask_kind="joint").action_space == Joint((2, 2))


def test_joint_mask_excludes_revealed_cells():
    _, ts, actions = play_random_episodes(adapt(make_minesweeper(3)), 32, 8)
    lengths = ts.terminated.argmax(1) + 1
    assert lengths.max() == 8
    for cells, length in zip(actions.tolist(), lengths, strict=True):
        assert len(set(map(tuple, cells[:length]))) == length


def test_time_limit_truncates_and_can_be_swept():
    def get_done_flags(limit, action):
        env = rlx.make("jumanji:Snake-v1", num_rows=5, num_cols=5, time_limit=limit)
        state = env.reset(KEY)[0].replace(action_mask=jnp.array([False, True, False, False]))
        state = state.replace(head_position=type(state.head_position)(2, 2))
        ts = env.step(KEY, state, action)[1]
        return ts.terminated, ts.truncated

    terminated, truncated = jax.jit(jax.vmap(get_done_flags))(
        jnp.array([1, 2, 1]), jnp.array([1, 1, 0])
    )
    assert terminated.tolist() == [False, False, True]
    assert truncated.tolist() == [True, False, True]
    assert rlx.make("jumanji:Snake-v1").factory.template.time_limit == 4000


def test_snake_terminates_on_empty_mask():
    state, ts, _ = play_random_episodes(
        rlx.make("jumanji:Snake-v1", num_rows=2, num_cols=3), 32, 60
    )
    trapped = ~ts.mask.any(-1) & (state.length < 6)
    assert trapped.any() and ts.terminated[trapped].all()


def test_agents_become_heads_with_summed_rewards():
    env = adapt(Pair)
    assert env.action_space == MultiDiscrete((3, 3))
    state, metrics = make_tiny_ppo(env).train(KEY)
    assert metrics["episode_return"].tolist() == [2 * (1 + 2)] * 2
    assert state.obs_moments["action_mask"] is None and state.obs_moments["time"] is not None
    last = env.step(KEY, jnp.int32(1), jnp.array([1, 2]))[1]
    assert last.truncated and not last.terminated


def test_adapt_rejects_misnamed_mask_and_second_player():
    class MisnamedMask(Pair):
        def get_observation(self, time):
            return {"time": time, "legal_actions": jnp.ones((2, 3), bool)}

    assert adapt(Pair).mask_source == "observation.action_mask"
    with pytest.raises(ValueError, match=r"observation\.legal_actions looks like an action mask"):
        adapt(MisnamedMask)
    with pytest.raises(ValueError, match="num_players = 2"):
        adapt(type("TwoPlayers", (Pair,), {"num_players": 2}))


def test_adapt_rejects_auto_reset_wrapper():
    with pytest.raises(ValueError, match="remove AutoResetWrapper"):
        adapt(AutoResetWrapper(make_minesweeper(3)))


def test_knapsack_matches_jumanji_and_preset_network_is_equivariant():
    env, library_env = rlx.make("jumanji:Knapsack-v1"), jumanji.make("Knapsack-v1")

    @jax.jit
    def step_both_envs(key):
        state, _ = env.reset(key)
        return env.step(key, state, 7)[1], library_env.step(state, 7)[1]

    ts, expected = jax.device_get(step_both_envs(KEY))
    assert ts.reward == expected.reward > 0 and (ts.mask == expected.observation.action_mask).all()
    obs = jax.tree.map(lambda x: np.stack([x, x[::-1]]), ts.obs)
    apply_network = partial(env.preset["network"].init_with_output, KEY, space=env.action_space)
    (logits, values), _ = jax.device_get(jax.jit(apply_network)(obs))
    assert np.allclose(logits[0], logits[1, ::-1], atol=1e-6) and logits.std() > 1e-4
    assert np.allclose(values[0], values[1], atol=1e-5)


def test_ppo_trains_with_joint_mask():
    _, metrics = make_tiny_ppo(adapt(make_minesweeper(3))).train(KEY)
    assert metrics["episodes"].all() and not metrics["illegal_actions"].any()
    assert (metrics["legal_share"] < 1).all()


@pytest.mark.parametrize(
    ("name", "size", "sizes"),
    [
        ("TSP-v1", {"num_cities": 7}, (7,)),
        ("CVRP-v1", {"num_nodes": 7}, (8,)),
        ("Knapsack-v1", {"num_items": 7}, (7,)),
        ("BinPack-v2", {"max_num_items": 7, "obs_num_ems": 9}, (9, 7)),
        ("GraphColoring-v1", {"num_nodes": 7}, (7,)),
        ("Minesweeper-v0", {"num_rows": 5, "num_cols": 7}, (5, 7)),
        ("Tetris-v0", {"num_rows": 12, "num_cols": 7}, (4, 7)),
    ],
)
def test_preset_parameter_shapes_are_independent_of_problem_size(name, size, sizes):
    def get_learned_shapes(env):
        state = jax.eval_shape(rlx.PPO(env, **env.preset).init, KEY)
        return state.params, state.obs_moments

    env = rlx.make(f"jumanji:{name}", **size)
    assert env.action_space.sizes == sizes
    assert get_learned_shapes(env) == get_learned_shapes(rlx.make(f"jumanji:{name}"))


def test_nearest_heuristic_matches_numpy():
    result = rlx.evaluate(rlx.make("jumanji:TSP-v1", num_cities=6), "nearest", KEY, 3)
    states = jax.device_get(result.final_states)
    for points, tour in zip(states.coordinates, states.trajectory, strict=True):
        for step in range(1, 6):
            distances = np.linalg.norm(points[tour[step:]] - points[tour[step - 1]], axis=1)
            assert distances.argmin() == 0


def test_instance_argument_replaces_generated_instance():
    square = {"coordinates": np.array([[0, 0], [0, 0.5], [0.5, 0.5], [0.5, 0]])}
    env = rlx.make("jumanji:TSP-v1", num_cities=4, instance=square)
    assert rlx.evaluate(env, "nearest", KEY, 2).returns.tolist() == [-2, -2]
    with pytest.raises(ValueError, match="set its size with the environment argument num_cities"):
        rlx.make("jumanji:TSP-v1", instance=square)


def test_reset_accepts_non_default_prng_key():
    reset_env = jax.jit(rlx.make("jumanji:TSP-v1", num_cities=4).reset)
    first, second = (reset_env(jax.random.key(seed, impl="rbg"))[0] for seed in (0, 1))
    assert (first.coordinates != second.coordinates).all()


class Discounted(jumanji.Environment):
    """Three steps with a reward of 1 each. The first two have the given discounts."""

    action_spec = specs.DiscreteArray(2)
    observation_spec = None

    def __init__(self, discounts=(1.0, 1.0), scale=1.0):
        self.discounts = jnp.array([*discounts, np.zeros_like(discounts[0])])
        self.potentials = {"time": lambda time: scale * time}
        self.named_players = {"scale": lambda key, obs, mask: jnp.int32(scale > 1)}

    def reset(self, key):
        shape = self.discounts.shape[1:]
        return jnp.int32(0), types.restart({"time": jnp.int32(0)}, shape=shape)

    def step(self, time, action):
        step_type = jnp.where(time == 2, types.StepType.LAST, types.StepType.MID)
        time_step = types.transition(1.0, {"time": time + 1}, self.discounts[time])
        return time + 1, time_step.replace(step_type=step_type)


@pytest.mark.parametrize(
    ("discounts", "expected", "tolerance"),
    [
        ((1.0, 1.0), 3, 0),
        ((0.0, 1.0), 1, 0),
        ((0.8, 0.25), 1 + 0.8 + 0.8 * 0.25, 0.04),  # four standard errors
        (((0.5, 0.5), (0.0, 1.0)), 1 + 0.5 + 0.5, 0.07),
    ],
)
def test_intermediate_discount_scales_expected_return(discounts, expected, tolerance):
    returns = rlx.evaluate(adapt(Discounted, discounts=discounts), "random", KEY, 4000).returns
    assert np.asarray(returns, float).mean() == pytest.approx(expected, abs=tolerance)


def test_unequal_agent_discounts_are_rejected():
    with pytest.raises(ValueError, match=r"discount is \[0.9 0.5\].*equal for all agents"):
        adapt(Discounted, discounts=((0.9, 0.5), (1.0, 1.0)))
    env = adapt(Discounted, discounts=((1.0, 1.0), (0.9, 0.5)))
    with pytest.raises(rlx.TrainingError, match="non-finite reward"):
        rlx.evaluate(env, "random", KEY, 1)


def test_potentials_and_players_use_swept_constructor_arguments():
    def evaluate_scale(scale):
        env = adapt(Discounted, scale=scale)
        return env.potentials["time"](2), env.named_players["scale"](KEY, None, None)

    potentials, actions = jax.vmap(evaluate_scale)(jnp.array([0.5, 3.0]))
    assert (potentials.tolist(), actions.tolist()) == ([1, 6], [0, 1])
