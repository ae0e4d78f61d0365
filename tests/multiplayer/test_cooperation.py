"""Every command scores a cooperative game with the policy as all players."""

import csv
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rlx
from rlx.cli import main
from rlx.policy.evaluation import evaluate
from rlx.runs.scoring import head_to_head
from rlx.runs.scoring.cooperation import score_agents
from tests.runs.conftest import without_curve  # noqa: F401

pettingzoo = pytest.importorskip("pettingzoo")

pytestmark = pytest.mark.usefixtures("without_curve")

KEY = jax.random.key(0)
STEP_COUNT, ACTION_COUNT = 12, 8
SETTINGS = {"total_steps": 64, "num_envs": 4, "rollout_length": 8, "num_minibatches": 1}
SETTINGS |= {"network": rlx.networks.MLP(()), "validate": True, "validation_episodes": 4}


class Coordination(rlx.Env):
    """The players get `rewards` if all actions of the episode are equal, as greedy ones are."""

    rewards: tuple[float, ...] = rlx.static((1.0, 1.0))
    step_count: int = rlx.static(STEP_COUNT)
    is_cooperative: bool | None = rlx.static(None)
    action_space = rlx.spaces.Discrete(ACTION_COUNT)

    @property
    def num_players(self):
        return len(self.rewards)

    def reset(self, key):
        return jnp.zeros(ACTION_COUNT, int), rlx.TimeStep(jnp.ones(1), jnp.ones(ACTION_COUNT, bool))

    def step(self, key, counts, action):
        counts = counts.at[action].add(1)
        return counts, self.reset(key)[1].replace(
            reward=jnp.array(self.rewards) * (counts.max() == self.step_count),
            terminated=counts.sum() == self.step_count,
            player=counts.sum() % self.num_players,
        )


class HostCoordination(pettingzoo.ParallelEnv):
    metadata = {}  # noqa: RUF012
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(ACTION_COUNT)

    def reset(self, seed=None, options=None):
        self.agents, self.actions = ["a", "b"], []
        return dict.fromkeys("ab", np.ones(1)), {}

    def step(self, actions):
        self.actions += actions.values()
        is_done = len(self.actions) == STEP_COUNT
        self.agents = [] if is_done else self.agents
        values = np.ones(1), float(is_done and len(set(self.actions)) == 1), is_done, False, {}
        return tuple(dict.fromkeys("ab", value) for value in values)


def choose_action_0(key, obs, mask):
    return 0


@pytest.mark.parametrize(
    ("name", "env_args"),
    [
        ("Coordination", {}),
        ("Coordination", {"is_cooperative": True, "rewards": (0.5, 1.5)}),
        ("HostCoordination", {"show_agent": False}),
    ],
)
def test_all_commands_score_team_return(name, env_args, tmp_path, capsys):
    path, csv_path = tmp_path / "run", tmp_path / "returns.csv"
    run = rlx.runs.train(f"{__file__}:{name}", path, env_args=env_args, **SETTINGS)
    is_sampled = name == "HostCoordination"  # a parallel game hides information
    assert run.validated(0)[0] == (0 if is_sampled else 1)
    assert "Wins" not in "".join(capsys.readouterr())
    assert not any("win_rate/random" in row for row in run.metrics())

    report = rlx.runs.evaluate(run, 4, greedy=True)
    assert report["mean_return"] == 1 and "seats" not in report
    assert "seats" not in rlx.runs.evaluate(run, 4, greedy=True, opponent="random")

    baselines = ["--baseline", f"{__file__}:choose_action_0", "--baseline", "random"]
    options = ["--greedy", "--episodes", "4", "--csv", str(csv_path)]
    assert main(["eval", str(path), *baselines, *options]) == 0
    _, *rows = csv.reader(csv_path.read_text().splitlines())
    assert [list(map(float, row[1:])) for row in rows] == [[1, 1, 0]] * 4

    with pytest.raises(ValueError, match="the game is cooperative"):
        rlx.runs.rate([run, "random"], games=4, greedy=True)


@pytest.mark.parametrize(
    ("env", "expected_return", "expected_cooperation"),
    [
        (Coordination(rewards=(0.1, 0.1, 0.1)), 0.1, True),
        (Coordination(rewards=(1.0, -1.0)), 0, False),
        (Coordination(is_cooperative=False), 0, False),
        (Coordination(rewards=(0.0, 0.0)), 0, None),
    ],
)
def test_score_agents_detects_cooperation_from_declaration_or_returns(
    env, expected_return, expected_cooperation
):
    def evaluate_agent(agent, opponent):
        return evaluate(env, agent, KEY, 4, opponent=opponent)

    (evaluation,), is_cooperative = score_agents(env, [choose_action_0], evaluate_agent)
    assert is_cooperative is expected_cooperation
    np.testing.assert_allclose(evaluation.returns, expected_return)


@pytest.mark.parametrize(
    ("env", "points"),
    [
        (Coordination(rewards=(0.1, 0.1, 0.1)), ({}, {})),
        (Coordination(), ({"env.size": 1}, {"env.size": 2})),
        (Coordination(rewards=(-1.0, 3.0), is_cooperative=True), ({}, {})),
    ],
)
def test_is_stronger_prefers_higher_team_return(env, points):
    first, second = (SimpleNamespace(point=x, ppo=SimpleNamespace(env=env)) for x in points)
    assert head_to_head.is_stronger((first, choose_action_0), (second, "random"))
    assert not head_to_head.is_stronger((first, "random"), (second, choose_action_0))


class SharedDraw(Coordination):
    """The player with the higher of two actions wins 1. A draw gives both players 0.5."""

    def step(self, key, counts, action):
        is_done = counts.any()
        won = 0.5 + 0.5 * jnp.sign(counts.argmax() - action)
        ts = self.reset(key)[1].replace(reward=is_done * jnp.stack([won, 1 - won]))
        return counts.at[action].add(1), ts.replace(terminated=is_done, player=1 - is_done)


def test_rate_accepts_agents_that_always_draw():
    ratings = rlx.runs.rate({"a": choose_action_0, "b": choose_action_0}, SharedDraw(), games=8)
    assert ratings.scores[0, 1] == 0.5


def test_evaluate_rejects_scalar_reward_in_cooperative_game():
    class ScalarReward(Coordination):
        def step(self, key, counts, action):
            return counts, self.reset(key)[1].replace(reward=1.0, terminated=True)

    with pytest.raises(ValueError, match=r"shape \(2,\) if is_cooperative is True"):
        evaluate(ScalarReward(is_cooperative=True), "random", KEY, 2)


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({}, None),
        ({"is_cooperative": True}, True),
        ({"metadata": {"is_cooperative": False}}, False),
    ],
)
def test_pettingzoo_adapter_reads_is_cooperative(members, expected):
    assert rlx.adapters.adapt(type("Game", (HostCoordination,), members)).is_cooperative is expected


def test_pettingzoo_classic_game_is_competitive():
    assert rlx.make("pettingzoo:tictactoe_v3").is_cooperative is False
