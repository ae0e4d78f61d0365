"""The lifetime of environment instances, mask detection, and errors for API violations."""

import sqlite3
import threading

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import rlx
from rlx.adapters import adapt
from rlx.adapters.host import pool
from rlx.adapters.host.callback import unwrap_callback_error
from rlx.host_protocol import get_host_resources
from tests.adapters.helpers import KEY, make_tiny_ppo

ZERO_OBS = np.zeros(1, np.float32)
MASK = np.array([False, True, False])


class OneStepEnv(gymnasium.Env):
    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return ZERO_OBS, {}

    def step(self, action):
        return ZERO_OBS, 1.0, True, False, {}


def make_variant(obs=ZERO_OBS, info=None, step_result=None, **members):
    """Return a subclass of `OneStepEnv` that resets to `obs` and `info`, and has `members`."""
    members.setdefault("reset", lambda self, seed=None, options=None: (obs, info or {}))
    if step_result is not None:
        members["step"] = lambda self, action: step_result
    return type("Variant", (OneStepEnv,), members)


def take_first_step(env):
    """Return the state and the time step after action 1, or raise the environment's exception."""
    try:
        return jax.device_get(jax.jit(lambda: env.step(KEY, env.reset(KEY)[0], 1))())
    except (ValueError, RuntimeError) as error:
        raise unwrap_callback_error(error) from None


def reset_two_instances(env):
    return jax.block_until_ready(jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 2)))


class ExclusiveEnv(OneStepEnv):
    """Allows one open instance, bound to its thread. Episode lengths alternate between 1 and 2."""

    is_open = False
    thread_ids = set()  # noqa: RUF012

    def __init__(self, reward=1.0):
        if ExclusiveEnv.is_open:
            raise RuntimeError("the license is in use")
        ExclusiveEnv.is_open, self.reward, self.episode_count = True, reward, 0
        self.database = sqlite3.connect(":memory:")

    def query_database(self):
        ExclusiveEnv.thread_ids.add(threading.get_ident())
        self.database.execute("select 1")

    def reset(self, *, seed=None, options=None):
        self.query_database()
        self.remaining_steps = 1 + self.episode_count % 2
        self.episode_count += 1
        return ZERO_OBS, {}

    def step(self, action):
        self.query_database()
        self.remaining_steps -= 1
        return ZERO_OBS, self.reward, self.remaining_steps == 0, False, {}

    def close(self):
        self.database.close()
        ExclusiveEnv.is_open = False


@pytest.fixture(scope="module")
def exclusive_ppo():
    return make_tiny_ppo(adapt(ExclusiveEnv), num_envs=1, total_steps=1024)


def test_exclusive_env_supports_training_evaluation_check_and_second_seed(exclusive_ppo):
    ppo = exclusive_ppo
    state, _ = ppo.update(ppo.init(KEY))
    result = rlx.evaluate(ppo.env, ppo.policy(state), KEY, 6)
    assert result.returns.tolist() == [1, 2, 1, 2, 1, 2] and not ExclusiveEnv.is_open
    # One step truncates the episode of the closed instance, and the other 15 complete 10 episodes.
    state, metrics = ppo.update(state)
    assert metrics["episodes"] == 11 and ExclusiveEnv.is_open
    assert ppo.update(ppo.init(jax.random.key(1)))[1]["episodes"] == 11
    report = rlx.check(lambda: ExclusiveEnv(), episodes=4)
    assert report.lengths == (1, 2, 1, 2) and report.mask_source is None
    assert not ExclusiveEnv.is_open


def test_train_closes_instances_after_last_update(exclusive_ppo):
    ppo = exclusive_ppo.replace(total_steps=32)
    assert ppo.train(KEY)[1]["episodes"].tolist() == [11, 10] and not ExclusiveEnv.is_open


def test_step_after_close_truncates_in_previous_state_with_zero_duration():
    env = adapt(make_variant(obs=ZERO_OBS + 7))

    def close_and_step():
        state, _ = env.reset(KEY)
        return env.step(KEY, get_host_resources(env).close(state, state), 0)[1]

    ts = jax.device_get(jax.jit(close_and_step)())
    assert (ts.obs, ts.reward, ts.duration, ts.truncated, ts.terminated) == (7, 0, 0, True, False)


def test_update_from_another_thread_uses_environment_thread(exclusive_ppo):
    state, results = exclusive_ppo.init(KEY), []
    thread = threading.Thread(target=lambda: results.append(exclusive_ppo.update(state)[1]))
    thread.start()
    thread.join()
    assert results[0]["episodes"] == 11 and len(ExclusiveEnv.thread_ids) == 1


def test_reset_suggests_one_env_if_second_instance_fails():
    with pytest.raises(Exception, match=r"license is in use.*set num_envs=1"):
        reset_two_instances(adapt(ExclusiveEnv))
    assert not ExclusiveEnv.is_open


def test_jitted_evaluate_closes_instance_and_play_reproduces_episode():
    class SeedRewardEnv(ExclusiveEnv):
        def reset(self, *, seed=None, options=None):
            self.reward = seed % 1000
            return super().reset()[0], {}

        def step(self, action):
            return ZERO_OBS, self.reward, True, False, {}

    env = adapt(SeedRewardEnv)
    policy = rlx.RandomPolicy(env.action_space)

    def evaluate_policy():
        result = rlx.evaluate(env, policy, KEY, 3)
        return result.returns, result.keys

    returns, keys = jax.block_until_ready(jax.jit(evaluate_policy)())
    assert len(set(returns.tolist())) == 3 and not ExclusiveEnv.is_open
    assert rlx.ppo.play(env, policy, keys[2])[-1][1].reward == returns[2]
    assert not ExclusiveEnv.is_open


def test_replacement_env_starts_with_next_episode():
    first, second = adapt(ExclusiveEnv), adapt(ExclusiveEnv, reward=5.0)
    step = jax.jit(lambda state: second.step(KEY, second.restart(KEY, state)[0], 0))
    state, ts = step(jax.jit(first.reset)(KEY)[0])
    assert (ts.reward, step(state)[1].reward) == (1, 5)


def test_step_rejects_replacement_env_with_other_action_space():
    first, second = adapt(OneStepEnv), adapt(make_variant(action_space=spaces.Discrete(4)))
    with pytest.raises(Exception, match=r"must keep the spaces.* Discrete\(.*3.* Discrete\(.*4"):
        jax.block_until_ready(jax.jit(lambda: second.step(KEY, first.reset(KEY)[0], 0))())


def test_adapt_copies_current_state_of_instance():
    instance = make_variant(step=lambda self, action: (ZERO_OBS, self.level, True, False, {}))()
    envs = []
    for instance.level in (1, 2):
        envs.append(adapt(instance))
    assert [take_first_step(env)[1].reward for env in envs] == [1, 2]


def test_exception_in_close_is_logged_once(caplog):
    env_class = make_variant(close=lambda self: self.window)
    assert take_first_step(adapt(lambda: env_class()))[1].reward == 1
    pool.close_all_instances()
    assert caplog.text.count("Variant.close() failed with AttributeError") == 1


def test_step_reads_observation_and_potential_at_truncation_but_not_termination():
    def reset(self, seed=None):
        self.is_terminal = False
        return ZERO_OBS, {}

    def compute_potential(self):
        return np.array([3.0 / (not self.is_terminal)])

    def end_episode(terminated):
        def step(self, action):
            self.is_terminal = terminated
            return None if terminated else 4, np.ones(1), [terminated], np.array([True]), {}

        env_class = make_variant(reset=reset, step=step, shaping_potential=compute_potential)
        return take_first_step(adapt(env_class))

    (_, terminal), (state, truncated) = end_episode(True), end_episode(False)
    assert terminal.terminated and terminal.reward == truncated.reward == 1
    assert state.potential == 3 and truncated.obs == 4 and not truncated.terminated


@pytest.mark.parametrize(
    ("high", "value", "dtype"), [(2**40, 2**35 + 1, np.float32), (2**31 - 1, 2**31 - 1, np.int32)]
)
def test_reset_does_not_overflow_large_integer_observation(high, value, dtype):
    space = spaces.Box(0, high, (1,), np.int64)
    env = adapt(make_variant(np.array([value]), observation_space=space))
    obs = np.asarray(jax.jit(env.reset)(KEY)[1].obs)
    assert obs.dtype == dtype and obs == dtype(value)


class MaskWrapper(gymnasium.Wrapper):
    def __init__(self, env, get_mask):
        super().__init__(env)
        self.get_mask = get_mask

    def action_masks(self):
        return self.get_mask(self.env)


def test_adapt_rejects_function_that_refers_to_original_instance():
    base = OneStepEnv()
    base.legal = legal = MASK.copy()
    base.get_mask = lambda env: env.legal
    for get_mask in (lambda _: base.legal, lambda _: legal, lambda _, env=base: env.legal):
        with pytest.raises(ValueError, match="refers to the original OneStepEnv"):
            adapt(MaskWrapper(base, get_mask))
    for get_mask in (base.get_mask, lambda env: env.legal[: base.action_space.n]):
        assert adapt(MaskWrapper(base, get_mask)).mask_source == "action_masks()"


def test_reset_rejects_factory_that_returns_same_instance():
    instance = OneStepEnv()
    with pytest.raises(Exception, match="returned the same OneStepEnv twice"):
        reset_two_instances(adapt(lambda: instance))


NESTED_SPACE = spaces.Dict(agent=spaces.Dict(action_mask=spaces.MultiBinary(3)))


@pytest.mark.parametrize(
    ("env_class", "mask_from", "expected"),
    [
        (make_variant(action_mask=lambda self: MASK), None, "action_mask()"),
        (make_variant(action_masks=MASK), None, "self.action_masks"),
        (make_variant(info={"action_masks": MASK}), None, 'info["action_masks"]'),
        (
            make_variant({"agent": {"action_mask": MASK}}, observation_space=NESTED_SPACE),
            None,
            'obs["agent"]["action_mask"]',
        ),
        (make_variant(info={"mask": MASK}), "mask", 'info["mask"]'),
        (make_variant(open_doors=lambda self: MASK), "open_doors", "open_doors()"),
        (make_variant(info={"mask": MASK}), False, None),
        (make_variant(info={"mask": np.ones((4, 4)), "illegal_actions": 2}), None, None),
    ],
)
def test_adapt_finds_mask_source(env_class, mask_from, expected):
    env = adapt(lambda: env_class(), mask_from=mask_from)
    assert env.mask_source == expected
    assert jax.jit(env.reset)(KEY)[1].mask.tolist() == (MASK | (expected is None)).tolist()


def step_and_set_mask_attribute(self, action):
    self.valid_moves = [1]
    return ZERO_OBS, 0, False, False, {}


def make_step_result(info):
    return ZERO_OBS, 0, False, False, info


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_variant(info={"mask": MASK}), r'info\["mask"\] looks like an action mask'),
        (make_variant(info={"extra": {"legalActions": [1]}}), "legalActions.* looks like"),
        (make_variant(get_valid_actions=lambda self: [1]), r"get_valid_actions\(\) looks like"),
        (make_variant(step_result=make_step_result({"action_mask": MASK})), "reset also provides"),
        (make_variant(step=step_and_set_mask_attribute), "self.valid_moves looks like"),
        (make_variant(info={"action_mask": MASK}, step_result=make_step_result({})), "is missing"),
        (make_variant(reset=lambda self: ZERO_OBS), r"\(obs, info dict\).*TypeError.*seed"),
        (make_variant(reset=lambda self, seed=None: ZERO_OBS), r"\(obs, info.*returned ndarray"),
        (make_variant(step_result=(ZERO_OBS, 0, True, {})), "terminated, truncated.*4 values"),
        (
            lambda: gymnasium.wrappers.TimeLimit(make_variant(step_result=(0, 0, 0, {}))(), 5),
            "returned 4 values",
        ),
        (make_variant(step_result=make_step_result(None)), r"info dict.*NoneType\)"),
        (
            make_variant(step_result=(ZERO_OBS, np.ones(2), True, False, {})),
            "reward must be a numeric scalar",
        ),
        (make_variant(np.ones(2)), r"obs must have shape \(1,\), not \(2,\)"),
        (make_variant(4, observation_space=spaces.Discrete(4)), r"in Discrete\(4\), not 4"),
        (make_variant([2**40], observation_space=spaces.Box(0, 9, (1,), int)), "must be in Box"),
        (
            make_variant({}, observation_space=NESTED_SPACE),
            r'obs\["agent"\]\["action_mask"\] is missing',
        ),
        (make_variant(num_players=2), r"num_players\D+2"),
        (type("OldGymEnv", (), {"reset": None, "step": None}), "must subclass gymnasium.Env"),
        (make_variant(__deepcopy__=lambda *_: 1 / 0)(), "cannot be copied"),
    ],
)
def test_invalid_env_raises_descriptive_error(source, message):
    with pytest.raises(ValueError, match=message):
        take_first_step(adapt(source))
