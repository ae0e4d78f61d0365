"""Training on Gymnasium environments, and the conversion of their actions and observations."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rlx
from rlx.adapters import adapt
from rlx.adapters.host import pool
from tests.adapters.helpers import KEY, make_tiny_ppo


class GuessEnv(gymnasium.Env):
    """The action that equals the observation has reward 1. The next higher action is illegal."""

    observation_space = spaces.Discrete(3, start=5)
    action_space = spaces.Discrete(3, start=5)
    open_count = step_count = 0

    def __init__(self, length=3):
        self.length = length
        GuessEnv.open_count += 1

    def close(self):
        GuessEnv.open_count -= 1

    def sample_observation(self):
        self.target = int(self.np_random.integers(3))
        return 5 + self.target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = self.length or int(self.np_random.integers(1, 6))
        return self.sample_observation(), {}

    def step(self, action):
        if not self.action_masks()[action - 5]:
            raise KeyError(f"action {action} is illegal")
        self.remaining_steps -= 1
        GuessEnv.step_count += 1
        reward = float(action - 5 == self.target)
        return self.sample_observation(), reward, self.remaining_steps == 0, False, {}

    def action_masks(self):
        assert self.remaining_steps > 0, "action_masks was called in a terminal state"
        return [action != (self.target + 1) % 3 for action in range(3)]

    def shaping_potential(self):
        return -self.remaining_steps


class ActionLogEnv(gymnasium.Env):
    """Logs each action. The observation is a step counter in an array that is updated in place."""

    observation_space = spaces.Box(0, 9, (1,), np.float64)
    actions = []  # noqa: RUF012

    def __init__(self, action_space, mask=None):
        self.action_space, self.counter = action_space, np.zeros(1)
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        self.counter[:] = 0
        return self.counter, self.info

    def step(self, action):
        ActionLogEnv.actions.append(action)
        self.counter += 1
        return self.counter, 0, False, True, self.info


@pytest.fixture(scope="module")
def ppo():
    settings = {"learning_rate": 0.05, "learning_rate_decay": 0.0, "gamma": 0.5}
    return make_tiny_ppo(adapt(GuessEnv), potential="own", **settings)


def test_update_learns_with_interleaved_evaluations(ppo):
    state = ppo.init(KEY)
    for _ in range(40):
        state, metrics = ppo.update(state)
        returns = rlx.evaluate(ppo.env, ppo.policy(state), KEY, 8, greedy=True).returns
    assert metrics["episode_length"] == 3 and metrics["episode_shaping"] > 0
    assert returns.tolist() == [3] * 8


def test_update_is_determined_by_key(ppo):
    def train_params(seed):
        params = ppo.update(ppo.init(jax.random.key(seed)))[0].params
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)])

    np.testing.assert_array_equal(train_params(0), train_params(0))
    initial_obs = jax.jit(lambda: jax.vmap(ppo.env.reset)(jax.random.split(KEY, 30))[1].obs)()
    assert np.any(np.asarray(initial_obs), axis=0).all()


def test_update_rejects_stale_state(ppo):
    state = ppo.init(KEY)
    ppo.update(state)
    with pytest.raises(Exception, match="stale state: its step count is 0, expected 16"):
        ppo.update(state)


def test_evaluate_does_not_step_finished_episodes():
    env, initial_count = adapt(GuessEnv, length=0), GuessEnv.step_count
    lengths = np.asarray(rlx.evaluate(env, rlx.RandomPolicy(env.action_space), KEY, 32).lengths)
    assert lengths.sum() == GuessEnv.step_count - initial_count
    assert set(lengths.tolist()) == {1, 2, 3, 4, 5}


def test_repeated_evaluations_and_resets_do_not_leak_instances(ppo):
    policy = jax.block_until_ready(ppo.policy(ppo.init(KEY)))
    initial_count = GuessEnv.open_count
    for _ in range(20):
        rlx.evaluate(ppo.env, policy, KEY, 8, greedy=True)
    assert GuessEnv.open_count == initial_count
    oldest_state = ppo.init(KEY)
    for _ in range(2 * pool.MAX_BATCHES):
        jax.block_until_ready(ppo.init(KEY))
    assert GuessEnv.open_count - initial_count <= 4 * pool.MAX_BATCHES
    with pytest.raises(Exception, match=r"expired state: .* no longer exists"):
        ppo.update(oldest_state)


def test_step_propagates_exception_message():
    env = adapt(GuessEnv)

    def take_illegal_action():
        state, ts = env.reset(KEY)
        return env.step(KEY, state, 5 + ts.mask.argmin())

    with pytest.raises(Exception, match=r"KeyError: 'action \d is illegal'"):
        jax.block_until_ready(jax.jit(take_illegal_action)())


@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_step_keeps_final_and_next_initial_observation(platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, **cases: cases[platform](x))
    env = adapt(ActionLogEnv, action_space=spaces.Discrete(2))

    def step_and_restart(key):
        state, final = env.step(key, env.reset(key)[0], jnp.int32(0))
        return final, env.restart(key, state)[1]

    keys = jax.random.split(KEY, (2, 3))
    final, initial = jax.device_get(jax.jit(jax.vmap(jax.vmap(step_and_restart)))(keys))
    assert final.obs.shape == (2, 3, 1) and (final.obs == 1).all() and (initial.obs == 0).all()
    assert final.truncated.all() and not final.terminated.any()


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3), np.int8([0, 0, 1]), 2),
        (spaces.MultiDiscrete([2, 3], start=[0, 4]), [0, 1, 0, 0, 1], [1, 6]),
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 0])), [1, 0]),
        (spaces.MultiBinary(2), np.array([[False, True], [True, False]]), [1, 0]),
        (spaces.Box(0.25, 0.25, (2,)), None, [0.25, 0.25]),
        (spaces.Box(0.1, 0.1, (1,), np.float64), None, [0.1]),
        (spaces.MultiDiscrete([[2], [2]], np.int8, start=[[-3], [0]]), [1, 0, 0, 1], [[-3], [1]]),
    ],
)
def test_step_passes_action_in_native_format(space, mask, expected):
    env = adapt(ActionLogEnv(space, mask))

    def take_random_action(key):
        state, ts = env.reset(key)
        choices = env.action_space.sample(key, ts.mask).choices
        return env.step(key, state, env.action_space.to_action(choices))

    jax.block_until_ready(jax.jit(take_random_action)(KEY))
    action = ActionLogEnv.actions[-1]
    assert space.contains(action) and action.tolist() == expected
    assert action.dtype == (np.int64 if type(space) is spaces.MultiBinary else space.dtype)


def test_reset_flattens_nested_observation_and_reads_its_mask():
    class NestedEnv(gymnasium.Env):
        action_space = spaces.Discrete(2)
        observation_space = spaces.Dict(
            action_mask=spaces.Box(0, 1, (2,), np.int8),
            parts=spaces.Tuple((spaces.MultiDiscrete([2, 3]), spaces.Box(0, 9, ()))),
        )

        def reset(self, *, seed=None, options=None):
            return {"action_mask": np.int8([0, 1]), "parts": ([1, 2], 7.0)}, {}

    env = adapt(NestedEnv)
    ts = jax.device_get(jax.jit(env.reset)(KEY)[1])
    assert ts.mask.tolist() == [False, True] and ts.obs["action_mask"].dtype == bool
    assert ts.obs["parts.0"].tolist() == [0, 1, 0, 0, 1] and ts.obs["parts.1"] == 7
    obs, mask = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", env.native_inputs)
    assert obs == {"action_mask": "int8[2]", "parts": ("int32[2]", "float32[]")}
    assert mask == "bool[2]" and env.obs_categories == {"parts.0": ((2, 3), (0, 0), (2,))}


def test_reset_reads_mask_from_wrapper():
    class MaskWrapper(gymnasium.Wrapper):
        def action_masks(self):
            return np.array([False, True])

    env = adapt(lambda: gymnasium.wrappers.TimeLimit(MaskWrapper(gymnasium.make("CartPole-v1")), 5))
    assert jax.jit(env.reset)(KEY)[1].mask.tolist() == [False, True]


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), [True], "must have 3 entries, not 1"),
        (spaces.Discrete(3), [0, 1, 2], "contains 2, like an additive mask or a list of indices"),
        (spaces.Discrete(3), np.array([-np.inf, 0, 0]), "contains -inf"),
        (spaces.Discrete(3), [0.5, np.nan, 1], "contains 0.5"),
        (spaces.Discrete(3), {0, 1, 2}, "must be an array or a list"),
        (spaces.Discrete(3), [[1], [1, 1]], "must be an array or a list"),
        (spaces.MultiDiscrete([2, 3]), ([1, 1, 1], [1, 1]), r"sizes \(2, 3\), not \(3, 2\)"),
        (spaces.Box(0, 1, (2,)), [1, 1], "continuous actions cannot be masked"),
        (spaces.Text(5), None, "action_space must be Discrete"),
    ],
)
def test_adapt_rejects_invalid_mask_or_action_space(space, mask, message):
    with pytest.raises(ValueError, match=message):
        adapt(ActionLogEnv(space, mask))


def test_adapt_rejects_traced_argument():
    with pytest.raises(ValueError, match="length cannot be swept"):
        jax.vmap(lambda length: adapt(GuessEnv, length=length))(jnp.arange(2))
