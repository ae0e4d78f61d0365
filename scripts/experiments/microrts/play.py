"""Play a trained policy in the original engine, against that engine's bots."""

from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from jax import Array

import rlx
from experiments.microrts import original
from experiments.tables import print_table
from rlx.types import Memory
from rlx_envs.microrts import MicroRTS, grid
from rlx_envs.microrts import game as g


def main(
    run: tyro.conf.Positional[Path],
    bots: tuple[str, ...] = ("random-biased", "worker-rush", "light-rush", "coac"),
    games: int = 100,
    map: str | None = None,
    lane: int | None = None,
    greedy: bool = False,
    seed: int = 0,
) -> None:
    """Play a run's policy in the original engine, as player 0, and count its results.

    Args:
        run: A run directory of MicroRTS.
        bots: The opponents. Also accepts passive, naive-mcts and names in gym_microrts.microrts_ai.
        games: The number of games against each bot.
        map: An XML file, 8 or 16. By default, the map of the run.
        lane: The index of the trial; by default the best one.
        greedy: Take the most probable action instead of sampling.
        seed: The seed of the policy. The original engine's bots cannot be seeded.
    """
    env_args: dict[str, Any] = {} if map is None else {"map": int(map) if map.isdigit() else map}
    try:
        loaded_run = rlx.runs.load(run, **env_args)
        env, policy = loaded_run.env, loaded_run.policy(lane)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    if not isinstance(env, MicroRTS):
        raise SystemExit(f"expected a MicroRTS run, but {run} has env={loaded_run.config.env!r}")
    if games < 1:
        raise SystemExit(f"--games must be at least 1, got {games}")
    opponents = {name: original.find_bot(name) for name in bots}
    agent = Agent(env, policy, jax.random.key(seed), greedy)
    rows = []
    for name, bot in opponents.items():
        engine = original.make_engine(env.start, env.max_ticks, bot=bot)
        results, ticks = play_games(engine, agent, games)
        rows.append([name, results[1], results[0], results[-1], round(ticks / games)])
    # Print the table last, because the original engine writes to stdout each time it starts.
    print_table(["bot", "wins", "draws", "losses", "mean ticks"], rows)


class Agent:
    """Player 0 in the original engine. It also tracks the wait orders, which that engine lacks."""

    def __init__(self, env: MicroRTS, policy: rlx.Policy, key: Array, greedy: bool) -> None:
        def sample_orders(
            key: Array, planes: Array, masks: Array, memory: Memory
        ) -> tuple[Array, Memory, Array, Array]:
            key, action_key = jax.random.split(key)
            game, player = grid.reconstruct_game(env.start, planes, masks, 0), jax.numpy.int32(0)
            obs, mask = env.view(game, player)
            action, memory = policy.bind_env(env, obs).step(
                action_key, obs, mask, memory, greedy=greedy
            )
            orders = env.decode_action(game, player, action)
            return key, memory, grid.to_components(orders), g.TICKS.get_value(orders)

        self.env, self.policy, self.key = env, policy, key
        self._sample_orders = jax.jit(sample_orders)
        self.reset()

    def reset(self) -> None:
        """Clear the recurrent state and the wait orders."""
        self.memory = self.policy.initial_memory()
        self.wait_ticks = np.zeros(len(self.env.start.cells), np.int32)

    def select_orders(self, planes: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return the orders [H·W, 7] for `planes` [H, W, 27] and `masks` [H·W, 79].

        A unit with a wait order receives no-ops until the wait ends.
        """
        self.wait_ticks = np.maximum(self.wait_ticks - 1, 0) * (masks[:, 0] != 0)
        masks = (masks != 0) & (self.wait_ticks == 0)[:, None]
        if self.memory is None and not masks.any():
            return np.zeros((len(masks), len(grid.COMPONENT_SIZES)), np.int32)
        inputs = planes.astype(np.uint8), masks
        self.key, self.memory, orders, wait_ticks = self._sample_orders(
            self.key, *inputs, self.memory
        )
        self.wait_ticks += np.asarray(wait_ticks)
        return np.array(orders)


def play_games(engine: original.Engine, agent: Agent, games: int) -> tuple[Counter[int], int]:
    """Play `games` games, and return the count of each result (1, 0, -1) and the total ticks."""
    results: Counter[int] = Counter()
    planes, ticks = engine.reset(), 0
    if not np.array_equal(planes[0], grid.planes(agent.env.start, 0)):
        raise SystemExit("the initial observation of the original engine differs from `env.start`")
    while results.total() < games:
        masks = engine.get_action_mask()[0]
        orders = agent.select_orders(planes[0], np.c_[engine.source_unit_mask[0], masks])
        planes, _, done, infos = engine.step(orders[None])
        ticks += 1
        if done[0]:  # the engine resets automatically
            results[int(infos[0]["raw_rewards"][0])] += 1
            agent.reset()
    return results, ticks
