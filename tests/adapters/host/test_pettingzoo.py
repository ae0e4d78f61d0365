"""The PettingZoo adapters, compared with reference calls of PettingZoo's API."""

from collections import Counter
from typing import ClassVar

import jax
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import rlx
from rlx.adapters import adapt, in_workers, suite_names
from rlx.adapters.host.game import get_turn
from tests.adapters.helpers import KEY

pettingzoo = pytest.importorskip("pettingzoo")

from pettingzoo.utils import conversions  # noqa: E402

from tests.adapters.host.random_envs import Race  # noqa: E402


class Auction(pettingzoo.ParallelEnv):
    """The reward is the sum of all bids minus twice the agent's. "b" terminates in round 1."""

    metadata: ClassVar = {"render_modes": ["ansi"]}
    render_mode = None

    def __init__(self, agents="abc", end_reason="truncated"):
        self.possible_agents, self.end_reason = list(agents), end_reason

    def observation_space(self, agent):
        return spaces.Discrete(9)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.round = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {x: {} for x in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.round += 1
        total, is_last = sum(actions.values()), self.round == 2
        terminations = {
            x: x == "b" or (is_last and self.end_reason == "terminated") for x in actions
        }
        truncations = {x: is_last and not terminations[x] for x in actions}
        self.agents = [x for x in actions if not (terminations[x] or truncations[x])]
        rewards = {x: total - 2 * bid for x, bid in actions.items()}
        return (
            dict.fromkeys(actions, total),
            rewards,
            terminations,
            truncations,
            {x: {} for x in actions},
        )

    def render(self):
        return f"round {self.round}"


def make_race() -> pettingzoo.AECEnv:
    return pettingzoo.utils.OrderEnforcingWrapper(Race())


def make_variant(base, **members):
    return type(base.__name__, (base,), members)


def build_adapter(source, **env_args):
    """Return one adapter instance for `source`, which can be stepped without compilation."""
    return adapt(source, **env_args).spec.factory()


def play_random_steps(env, count, length):
    """Return the states, time steps and actions [count, length] of random legal play."""
    keys, generator, history = jax.random.split(KEY, count), np.random.default_rng(0), []
    state, ts = jax.jit(jax.vmap(env.reset))(keys)
    step = jax.jit(jax.vmap(env.step))
    for _ in range(length):
        action = (generator.random(ts.mask.shape) * np.asarray(ts.mask)).argmax(-1)
        state, ts = step(keys, state, action)
        history.append((state, ts, action))
    return jax.tree.map(lambda *xs: np.stack(xs, 1), *history)


def test_connect_four_matches_reference_at_every_step():
    env = rlx.make("pettingzoo:connect_four_v3")
    assert (env.num_players, env.hidden_information) == (2, False)
    assert env.mask_source == 'obs["action_mask"]'
    _, steps, actions = play_random_steps(env, 6, 42)
    reference = pettingzoo.make("aec", "classic/connect_four_v3")
    for game, moves in enumerate(actions):
        reference.reset()
        for time, action in enumerate(moves):
            ts = jax.tree.map(lambda x, index=(game, time): x[index], steps)
            reference.step(action)
            obs, _, terminated, _, _ = reference.last()
            assert ts.reward.tolist() == [reference.rewards[x] for x in reference.possible_agents]
            assert (ts.terminated, ts.truncated, ts.duration) == (terminated, False, 1)
            if terminated:
                break
            assert reference.possible_agents[ts.player] == reference.agent_selection
            np.testing.assert_array_equal(ts.obs["observation"], obs["observation"])
            np.testing.assert_array_equal(ts.mask, obs["action_mask"])
        assert terminated
    assert steps.reward.any()


def test_parallel_game_hides_actions_until_round_ends():
    env = rlx.make("pettingzoo:rps_v2", max_cycles=3)
    assert env.hidden_information is True
    _, steps, actions = play_random_steps(env, 4, 6)
    reference = pettingzoo.make("parallel", "classic/rps_v2", max_cycles=3)
    assert (steps.player == [1, 0] * 3).all() and (steps.duration == [0, 1] * 3).all()
    assert (steps.truncated == [False] * 5 + [True]).all() and not steps.terminated.any()
    assert not steps.reward[:, ::2].any()
    for game, moves in enumerate(actions):
        observations, _ = reference.reset()
        for time in (0, 2, 4):
            assert steps.obs[game, time].argmax() == observations["player_1"]
            round_actions = dict(zip(reference.agents, moves[time:], strict=False))
            observations, rewards, *_ = reference.step(round_actions)
            assert steps.reward[game, time + 1].tolist() == list(rewards.values())
            assert steps.obs[game, time + 1].argmax() == observations["player_0"]


def test_aec_adapter_tracks_players_and_returns_when_agents_change(caplog):
    adapter, reference, case_counts = build_adapter(make_race), make_race(), Counter()
    for seed in range(60):
        generator, returns, player_returns = np.random.default_rng(seed), Counter(), np.zeros(3)
        obs, info = adapter.reset(seed=seed)
        reference.reset(seed=seed)
        players = "abc" if reference.agent_selection == "a" else "bca"
        terminated = truncated = is_truncation = False
        for agent in reference.agent_iter():
            expected_obs, reward, agent_terminated, agent_truncated, expected_info = (
                reference.last()
            )
            returns[agent] += reward
            is_truncation |= agent_truncated and not agent_terminated
            action = None
            if not (agent_terminated or agent_truncated):
                assert not (terminated or truncated)
                assert players[get_turn(adapter).player] == agent
                np.testing.assert_array_equal(obs, expected_obs)
                np.testing.assert_array_equal(info["action_mask"], expected_info["action_mask"])
                action = generator.choice(np.flatnonzero(expected_info["action_mask"]))
                obs, _, terminated, truncated, info = adapter.step(action)
                player_returns += get_turn(adapter).reward
            reference.step(action)
        assert player_returns.tolist() == [returns[agent] for agent in players]
        assert (terminated, truncated) == (not is_truncation, is_truncation)
        case_counts.update([players, ("truncated", is_truncation), ("joined", "c" in returns)])
    assert len(case_counts) == 6
    assert not caplog.records


def test_truncation_returns_observation_of_next_agent():
    for seed in range(4):
        adapter = build_adapter(Race, limit=1)
        first, _ = adapter.reset(seed=seed)
        last, _, _, truncated, _ = adapter.step(1)
        assert truncated and last[1] == 1 - first[1]


def test_unseeded_resets_are_determined_by_first_seed():
    def list_first_agents(seed):
        adapter = build_adapter(Race)
        adapter.reset(seed=seed)
        return [adapter.reset()[0][1] for _ in range(32)]

    assert list_first_agents(1) == list_first_agents(1) != list_first_agents(2)


@pytest.mark.parametrize("end_reason", ["terminated", "truncated"])
@pytest.mark.parametrize("convert", [lambda env: env, conversions.parallel_to_aec])
def test_round_skips_terminated_agents_and_has_duration_on_last_step(convert, end_reason):
    adapter = build_adapter(lambda: convert(Auction(end_reason=end_reason)), show_agent=True)
    assert adapter.properties.hidden_information is True
    assert adapter.reset(seed=0)[0] == {"observation": 0, "agent": 0}
    steps, departures = [], []
    for action in (1, 2, 0, 2, 1):
        obs, _, terminated, truncated, _ = adapter.step(action)
        player, reward, duration, has_left = get_turn(adapter)
        departures.append(np.flatnonzero(has_left).tolist())
        steps.append((obs["observation"], player, reward.tolist(), duration))
    assert steps[:4] == [
        (0, 1, [0, 0, 0], 0),
        (0, 2, [0, 0, 0], 0),
        (3, 0, [1, -1, 3], 1),
        (3, 2, [0, 0, 0], 0),
    ]
    assert steps[4][2:] == ([-1, 0, 1], 1)
    assert departures == [[], [], [1], [1], [0, 1, 2] if end_reason == "terminated" else [1]]
    assert (terminated, truncated) == (end_reason == "terminated", end_reason == "truncated")


def test_single_agent_game_is_single_player_env():
    env = adapt(Auction, agents="a")
    _, steps, actions = play_random_steps(env, 3, 2)
    assert (env.num_players, env.hidden_information) == (1, None)
    np.testing.assert_array_equal(steps.reward, -actions)
    assert (steps.duration == 1).all() and (steps.truncated == [False, True]).all()


def test_per_agent_masks_and_potentials_map_to_player_indices():
    game_class = make_variant(
        Auction,
        action_masks=lambda self, agent: np.arange(3) == "abc".index(agent),
        shaping_potential=lambda self, agent: 1 + "abc".index(agent),
    )
    states, _, actions = play_random_steps(adapt(game_class, show_agent=False), 1, 4)
    assert actions.tolist() == [[0, 1, 2, 0]]
    assert states.potential[0].tolist() == [[1, 2, 3]] * 2 + [[1, 0, 3]] * 2


def test_terminate_illegal_wrapper_sets_illegal_flag_and_penalty():
    adapter = rlx.make("pettingzoo:tictactoe_v3").spec.factory()
    adapter.reset(seed=0)
    assert not adapter.step(4)[4]["illegal"]
    _, _, terminated, truncated, info = adapter.step(4)
    assert (terminated, truncated, info["illegal"]) == (True, False, True)
    assert get_turn(adapter).reward.tolist() == [0, -1]


def test_hidden_information_is_none_unless_declared():
    assert adapt(Race).hidden_information is None
    assert adapt(make_variant(Race, hidden_information=True)).hidden_information is True
    assert (
        adapt(make_variant(Race, metadata={"hidden_information": False})).hidden_information
        is False
    )


@pytest.mark.parametrize(
    ("source", "env_args", "warning"),
    [
        (Auction, {}, "cannot distinguish them"),
        (Auction, {"show_agent": False}, None),
        (make_variant(Race, _accumulate_rewards=lambda self: None), {}, "must return the sum"),
    ],
)
def test_adapter_warns_about_duplicate_observations_and_inconsistent_rewards(
    source, env_args, warning, caplog
):
    adapter = build_adapter(source, **env_args)
    adapter.reset(seed=0)
    adapter.step(1)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            make_variant(
                Race, action_space=lambda self, agent: spaces.Discrete(3 + (agent == "c"))
            ),
            "must have the same action_space.*PadActionSpaceV1",
        ),
        (
            make_variant(
                Auction, observation_space=lambda self, agent: spaces.Discrete(ord(agent))
            ),
            "PadObservationsParallelV1",
        ),
        (make_variant(Race, possible_agents=[]), "possible_agents must list .* missing or empty"),
        (make_variant(Race, possible_agents=["a", "c"]), "'b', which is not in possible_agents"),
        (make_variant(Race, reset=lambda self: None), "reset must accept seed"),
        (
            make_variant(Auction, reset=lambda self, seed: {"a": 0}),
            "PettingZoo's API.*returned dict",
        ),
        (make_variant(Auction, legal_moves=lambda self, agent: [0]), "looks like an action mask"),
        (
            make_variant(Auction, shaping_potential=lambda self: 0),
            "must take one argument, the agent",
        ),
        (lambda: conversions.turn_based_aec_to_parallel(Race()), "pass the AEC environment"),
    ],
)
@pytest.mark.filterwarnings("ignore:The base environment")
def test_adapt_rejects_unsupported_game(source, message):
    with pytest.raises(ValueError, match=message):
        adapt(source)


def test_step_raises_if_terminated_agent_is_not_removed():
    adapter = build_adapter(make_variant(Race, _was_dead_step=lambda self, action: None))
    adapter.reset(seed=0)
    with pytest.raises(ValueError, match="agents still contains"):
        adapter.step(2)


def test_make_resolves_names_and_validates_arguments(tmp_path):
    assert {"pettingzoo:tictactoe_v3", "pettingzoo:rps_v2"} <= set(suite_names("pettingzoo"))
    assert rlx.make("pettingzoo:classic/rps-v2", num_actions=5).action_space.num_logits == 5
    with pytest.raises(ValueError, match="did you mean 'tictactoe_v3'"):
        rlx.make("pettingzoo:tictactoe_v2")
    with pytest.raises(ValueError, match="did you mean 'max_cycles'"):
        rlx.make("pettingzoo:rps_v2", max_cycle=3)
    (file := tmp_path / "my_zoo_game.py").write_text(
        "import pettingzoo\ndef game():\n    return pettingzoo.make('aec', 'classic/rps_v2')\n"
    )
    assert "agent" in rlx.make(f"{file}:game", show_agent=True).obs_categories


def test_adapt_copies_current_state_of_game_instance():
    instance = make_race()
    instance.unwrapped.limit = 2
    first, second = build_adapter(instance), build_adapter(instance)
    assert first.unwrapped is not second.unwrapped and first.unwrapped.limit == 2


def test_write_replay_uses_game_renderer(tmp_path):
    def write_replay(env):
        def play_episode(env):  # compiling a policy would take seconds
            instance, done = env.spec.factory(), False
            instance.reset(seed=0)
            for action in range(9):
                done = done or any(instance.step(action % env.action_space.num_logits)[2:4])

        return env.write_replay(play_episode, tmp_path / "replay", 2)[0]

    assert write_replay(adapt(Auction)).read_text().splitlines() == [
        "round 0",
        "round 1",
        "round 2",
    ]
    with Image.open(write_replay(rlx.make("pettingzoo:tictactoe_v3", screen_height=60))) as gif:
        assert gif.n_frames == 8  # the first player completes a diagonal on the seventh move


def test_workers_match_single_process_games():
    expected, actual = (
        play_random_steps(env, 4, 6) for env in (adapt(Race), in_workers(adapt(Race), 2))
    )
    jax.tree.map(np.testing.assert_array_equal, expected[1:], actual[1:])
    assert expected[1].info["out"].any() and expected[1].reward.any()


@pytest.mark.presets
def test_preset_learns_tic_tac_toe():
    env = rlx.make("pettingzoo:tictactoe_v3")
    assert not rlx.check(env).errors
    ppo = rlx.PPO(env, **env.preset | {"total_steps": 300_000})
    policy = ppo.policy(ppo.train(KEY)[0])
    result = rlx.evaluate(env, policy, KEY, 1000, greedy=True, opponent="random")
    assert result.returns.mean() >= 0.75
