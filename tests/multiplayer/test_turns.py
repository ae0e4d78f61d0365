from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rlx
from tests.multiplayer.games import HiddenCards, Offers, RockPaperScissors, Signal, train_policy
from tests.ppo.probes import FixedCritic, make_scripted_env, make_scripted_ppo

KEY = jax.random.key(1)


class ReplayEnv(rlx.Env):
    """Replays arrays that are indexed by the time, which is also the observation."""

    player: jax.Array
    reward: jax.Array
    potential: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    player_count: int = rlx.static()
    hidden: bool = rlx.static(False)
    out: jax.Array | None = None

    action_space = rlx.spaces.Discrete(1)
    num_players = property(lambda self: self.player_count)
    hidden_information = property(lambda self: self.hidden)
    potentials = property(lambda self: {"replay": lambda time: self.potential[time]})

    def make_timestep(self, time):
        return time, rlx.TimeStep(jnp.float32(time), jnp.ones(1, bool), player=self.player[time])

    def reset(self, key):
        return self.make_timestep(0)

    def step(self, key, time, action):
        state, ts = self.make_timestep(time + 1)
        ends = {"terminated": self.terminated[time], "truncated": self.truncated[time]}
        info = {} if self.out is None else {"out": self.out}
        return state, ts.replace(reward=self.reward[time], info=info, **ends)


LENGTH, GAMMA, LAMBDA = 9, 0.9, 0.6
VALUES = tuple(np.random.default_rng(0).normal(size=LENGTH + 1).round(2).tolist())


@jax.jit
def estimate_targets(ppo, key):
    state = ppo.init(key)
    rollout = rlx.ppo.update.collect_samples(ppo, state)[2]
    return rollout.turns.is_learner, rlx.ppo.update.prepare_batch(ppo, state, rollout)[2]


def compute_reference_targets(env, reward, potential, is_learner):
    """Return each player's float64 λ-return over its turns, with the others as its environment."""
    player, targets = np.asarray(env.player), {}
    for time in reversed(range(LENGTH)):
        if not is_learner[time]:
            continue
        seat = player[time]
        later = [t for t in range(time + 1, LENGTH + 1) if player[t] == seat]
        end = min(later, default=LENGTH)
        factor = GAMMA ** (end - time)
        discounted_reward = sum(GAMMA ** (t - time) * reward[t, seat] for t in range(time, end))
        if end < LENGTH:
            rest = (1 - LAMBDA) * VALUES[end] + LAMBDA * targets[end] + potential[end, seat]
        elif env.terminated[-1] or (env.out is not None and env.out[seat] and not later):
            rest = 0
        else:
            last = end if later else time
            rest = VALUES[last] + potential[last, seat]
        targets[time] = discounted_reward + factor * rest - potential[time, seat]
    return targets


@pytest.mark.parametrize(
    "scenario", ["by seat", "hidden zero-sum", "zero-sum, potential by seat", "against an opponent"]
)
def test_targets_match_lambda_returns_over_each_players_turns(scenario):
    player_count, rng = 2 if "zero-sum" in scenario else 3, np.random.default_rng(1)
    for trial in range(12):
        player = np.append(0, rng.integers(player_count, size=LENGTH))
        reward, potential = rng.normal(size=(2, LENGTH + 1, player_count))
        arrays = reward, potential
        if player_count == 2:
            reward, acting = reward[:, :1] * [1, -1], (np.arange(LENGTH + 1), player)
            arrays = reward[acting], potential
        if scenario == "hidden zero-sum":
            potential = potential[:, :1] * [1, -1]
            arrays = reward[acting], potential[acting]
        last = np.arange(LENGTH) == LENGTH - 1
        tables = player, *arrays, last & (trial % 3 == 0), last & (trial % 3 == 1)
        env = ReplayEnv(*map(jnp.asarray, tables), player_count, hidden="hidden" in scenario)
        if scenario == "by seat":
            env = env.replace(out=(jnp.arange(3) == trial // 3) & (jnp.arange(3) != player[-1]))
        ppo = rlx.PPO(
            env,
            network=FixedCritic(VALUES),
            potential="replay",
            opponents=["random"] * (scenario == "against an opponent"),
            **{"num_envs": 1, "rollout_length": LENGTH, "num_minibatches": 1},
            **{"gamma": GAMMA, "gae_lambda": LAMBDA, "normalize_reward": False},
        )
        is_learner, batch = estimate_targets(ppo, jax.random.key(trial))
        is_learner = np.ones(LENGTH, bool) if is_learner is None else np.asarray(is_learner[:, 0])
        for time, target in compute_reference_targets(env, reward, potential, is_learner).items():
            assert batch.target[time, 0] == pytest.approx(target, abs=1e-5)
        if batch.sample_weight is not None:
            np.testing.assert_array_equal(batch.sample_weight[:, 0] > 0, is_learner)


def test_three_players_learn_backward_induction_despite_misleading_potential():
    def compute_misleading_potential(turn):
        return jnp.array([-3.0, -3.0, 3.0]) * turn

    policy, _ = train_policy(
        Offers(), potential=compute_misleading_potential, shaping_span=None, gamma=1.0
    )
    assert policy.greedy(np.eye(3), np.ones((3, 2), bool)).tolist() == [1, 1, 0]
    assert policy.value(np.eye(3)[2], jnp.int32(2), seat=2) == pytest.approx(2, abs=0.3)
    with pytest.raises(ValueError, match="seat"):
        policy.value(np.eye(3)[2], jnp.int32(2))


def test_simultaneous_rock_paper_scissors_converges_to_equilibrium():
    settings = {"entropy_weight": 0.1, "normalize_advantages": False, "learning_rate_decay": 1.0}
    settings |= {"learning_rate": 1e-3, "optimizer": partial(optax.adam, b1=0), "num_epochs": 1}
    policy, _ = train_policy(RockPaperScissors(), total_steps=1_000_000, num_envs=128, **settings)
    probabilities = jax.nn.softmax(policy.logits(np.eye(2)))
    np.testing.assert_allclose(probabilities, [[0.25, 0.25, 0.5]] * 2, atol=0.06)


def test_recurrent_state_is_separate_for_each_player():
    policy, _ = train_policy(HiddenCards(), network=rlx.networks.Recurrent(16, ()), gamma=0.5)
    counters = rlx.evaluate(HiddenCards(), policy, KEY, 1000, greedy=True).counters
    assert counters["own"].mean() == 2
    assert counters["other"].mean() == pytest.approx(1, abs=0.15)


def test_reward_or_potential_without_player_axis_is_rejected():
    class Scalar(Offers):
        def step(self, key, turn, action):
            return turn, self.make_timestep(turn).replace(reward=1.0, terminated=True)

    with pytest.raises(rlx.CheckError, match="one number for each of 3 players"):
        rlx.check(Scalar())
    with pytest.raises(ValueError, match="one number for each of 3 players"):
        train_policy(Scalar())
    with pytest.raises(ValueError, match="potential must give one number for each of 2"):
        train_policy(Signal(), potential=lambda state: 1.0)
    with pytest.raises(rlx.TrainingError, match="not below num_players"):
        make_scripted_ppo(
            make_scripted_env([0, 1], players=[0, 1, 0]).replace(num_players=1), 2, total_steps=1
        ).train(KEY)
    assert rlx.check(RockPaperScissors(), episodes=4).lengths == (2,) * 4
