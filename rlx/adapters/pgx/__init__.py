"""The adapter for pgx games, with any number of players."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from jax import Array

from rlx.adapters.env_factory import EnvFactory
from rlx.adapters.pgx.players import make_players
from rlx.adapters.presets import get_accelerator_preset, get_preset
from rlx.env import Env, PlayEpisode, TimeStep, static
from rlx.errors import check_arguments, make_name_error, require_integer
from rlx.gif import subsample_frames, write_gif
from rlx.spaces import Discrete

_IMPERFECT_INFORMATION = {
    "kuhn_poker",
    "leduc_holdem",
    "sparrow_mahjong",
    "mahjong",
    "bridge_bidding",
}
# A poker observation is the same before and after a check, so even a recurrent policy needs
# the action history.
_DEFAULT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "go_9x9": {"size": 9},  # both board sizes share one class
    "kuhn_poker": {"history": 2},
    "leduc_holdem": {"history": 7},
}
_PROBE_EPISODES, _PROBE_STEPS = 256, 512


class PgxState(NamedTuple):
    """pgx's state as `game`, and the random ID that pgx assigned to the first player."""

    game: pgx.State
    first_player: Array
    moves: Array | None = None  # one-hot [history, num_actions], the most recent first

    @property
    def obs(self) -> Array:
        """The observation of the current player."""
        obs = self.game.observation
        return obs if self.moves is None else jnp.append(obs, self.moves)


class PgxEnv(Env):
    """A pgx game. pgx has no time limit, so the adapter truncates after `time_limit` moves.

    The last `history` moves are appended to a flat observation.
    """

    factory: EnvFactory
    time_limit: int
    num_actions: int = static()
    history: int = static(0)
    zero_sum: bool = static(True)
    """Whether a two-player game's reward is a scalar for the current player, or one per player."""

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.num_actions)

    @property
    def num_players(self) -> int:
        return self.factory.template.num_players

    @property
    def hidden_information(self) -> bool | None:
        game = self.factory.template
        default = game.id in _IMPERFECT_INFORMATION if game.id in list_names() else None
        return getattr(game, "hidden_information", default)

    @property
    def is_cooperative(self) -> bool | None:
        return getattr(self.factory.template, "is_cooperative", None)

    @property
    def mask_source(self) -> str:
        return "state.legal_action_mask"

    @property
    def named_players(self) -> Mapping[str, Callable[..., Any]]:
        supported = self.num_players == 2 and self.zero_sum and not self.hidden_information
        return make_players(self.factory, self.num_actions, self.time_limit) if supported else {}

    @property
    def preset(self) -> dict[str, Any]:
        return get_preset("pgx", self.factory.template.id, self.num_players)

    @property
    def accelerator_preset(self) -> dict[str, Any]:
        return get_accelerator_preset("pgx", self.factory.template.id)

    def reset(self, key: Array) -> tuple[PgxState, TimeStep]:
        game = self.factory.build_env().init(key)
        moves = jnp.zeros((self.history, self.num_actions), bool) if self.history else None
        state = PgxState(game, game.current_player, moves)
        return state, TimeStep(state.obs, game.legal_action_mask, info={"illegal": False})

    def step(self, key: Array, state: PgxState, action: Array) -> tuple[PgxState, TimeStep]:
        current_id = state.game.current_player
        # pgx would wrap or clamp an out-of-range action, so mark it as illegal.
        legal = state.game.legal_action_mask & (action >= 0) & (action < self.num_actions)
        game = self.factory.build_env().step(
            state.game.replace(legal_action_mask=legal), action, key
        )
        player_ids = self._get_player_ids(state)
        per_player = self.num_players > 2 or (self.num_players == 2 and not self.zero_sum)
        rewards = game.rewards[player_ids if per_player else current_id % self.num_players]
        if state.moves is not None:
            one_hot = jnp.arange(self.num_actions) == action
            state = state._replace(moves=jnp.vstack([one_hot, state.moves[:-1]]))
        state = state._replace(game=game)
        return state, TimeStep(
            obs=state.obs,
            mask=game.legal_action_mask,
            reward=rewards.astype(jnp.float32),
            terminated=game.terminated,
            truncated=game.truncated | (game._step_count >= self.time_limit),
            info={"illegal": ~legal[action]},
            player=(player_ids == game.current_player).argmax().astype(jnp.int32),
        )

    def _get_player_ids(self, state: PgxState) -> Array:
        """Return pgx's randomly assigned player IDs in turn order, from the first player."""
        ids = getattr(state.game, "_shuffled_players", jnp.arange(self.num_players))
        return jnp.roll(ids, -(ids == state.first_player).argmax())

    def write_replay(self, play: PlayEpisode, stem: Path, fps: float) -> list[Path]:
        games = subsample_frames([state.game for state, _ in play(self)])
        if games[0].env_id.startswith("minatar"):  # pgx cannot animate these
            return [write_gif((_render_minatar(game.observation) for game in games), stem, fps)]
        pgx.save_svg_animation(games, path := Path(f"{stem}.svg"), frame_duration_seconds=1 / fps)
        return [path]


def _render_minatar(channels: np.ndarray) -> np.ndarray:
    """Return an RGB image in which each cell has pgx's color for its last active channel."""
    from pgx.minatar.utils import get_cmap

    colors = np.uint8(255 * np.array([(0, 0, 0), *get_cmap(channels.shape[-1])]))
    last_channel = (channels * np.arange(1, channels.shape[-1] + 1)).max(-1)
    return np.asarray(colors)[last_channel].repeat(32, 0).repeat(32, 1)


@lru_cache(maxsize=16)
def _is_zero_sum(game: pgx.Env) -> bool:
    """Return whether the rewards of `game` sum to 0 at every step of random episodes."""

    def is_running(carry: tuple[pgx.State, Array, Array]) -> Array:
        state, _, zero_sum = carry
        return zero_sum & ~state.terminated & ~state.truncated & (state._step_count < _PROBE_STEPS)

    def take_random_step(carry: tuple[pgx.State, Array, Array]) -> tuple[pgx.State, Array, Array]:
        state, (key, action_key, step_key) = carry[0], jax.random.split(carry[1], 3)
        logits = jnp.where(state.legal_action_mask, 0.0, -jnp.inf)
        state = game.step(state, jax.random.categorical(action_key, logits), step_key)
        return state, key, abs(state.rewards.sum()) <= 1e-5 * abs(state.rewards).sum()

    def play_episode(keys: Array) -> Array:
        start = game.init(keys[0]), keys[1], jnp.array(True)
        return jax.lax.while_loop(is_running, take_random_step, start)[2]

    with jax.core.eval_context():  # outside any enclosing trace
        keys = jax.random.split(jax.random.key(0), (_PROBE_EPISODES, 2))
        return bool(jax.jit(jax.vmap(play_episode))(keys).all())


def adapt(
    source: pgx.Env | type,
    /,
    time_limit: int = 10_000,
    history: int = 0,
    zero_sum: bool | None = None,
    **env_args: Any,
) -> PgxEnv:
    """Wrap a pgx class or instance. `env_args` go to its constructor.

    `zero_sum` declares whether a two-player game's rewards sum to 0. If it is None, a built-in game
    is zero-sum, and a user-defined game is tested by random play.
    """
    check_arguments(adapt, {"zero_sum": zero_sum}, complete=False)
    factory = EnvFactory.from_source(source, env_args, ("time_limit", "history", "zero_sum"))
    game = factory.template
    start = jax.eval_shape(game.init, jax.random.key(0))
    if (history := require_integer("history", history, 0, 1000)) and start.observation.ndim != 1:
        raise ValueError(
            f"history={history} requires a flat observation, "
            f"but that of {game.id} has shape {start.observation.shape}"
        )
    if zero_sum is None and not getattr(game, "is_cooperative", False):
        user_defined = not type(game).__module__.startswith("pgx.")
        zero_sum = not (user_defined and game.num_players == 2) or _is_zero_sum(game)
    return PgxEnv(factory, time_limit, start.legal_action_mask.shape[0], history, bool(zero_sum))


def list_names() -> list[str]:
    """Return the IDs of pgx's registered games."""
    return list(pgx.available_envs())


def make(name: str, /, **env_args: Any) -> PgxEnv:
    """Return the game that pgx registers as `name`."""
    if name == "bridge_bidding":  # `pgx.make` does not accept its required results table
        from pgx.bridge_bidding import BridgeBidding

        if not Path(env_args.get("dds_results_table_path", "")).is_file():
            raise ValueError("bridge_bidding requires dds_results_table_path, pgx's results table")
        return adapt(BridgeBidding, **env_args)
    if name not in list_names():
        raise make_name_error("pgx game", name, list_names())
    with jax.ensure_compile_time_eval():  # importing a game creates arrays
        game = pgx.make(name)  # type: ignore[arg-type]
    return adapt(type(game), **_DEFAULT_ARGUMENTS.get(name, {}) | env_args)
