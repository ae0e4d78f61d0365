"""The metrics of an update that do not come from the loss."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from rlx.discounting import accumulate_discounted
from rlx.episodes import is_illegal
from rlx.multiplayer.opponents import SELF
from rlx.player_axis import compute_margin, expand_player_axis, select_player
from rlx.policy.normalization import Moments
from rlx.ppo.batch import Batch
from rlx.ppo.rewards import Rewards
from rlx.ppo.rollout import Rollout
from rlx.spaces import Space
from rlx.types import MeshAxes, Metrics

FEASIBLE_RATE = "feasible_rate"
WIN_RATE_PREFIX = "win_rate/"


def list_total_names(counters: Iterable[str], terms: Iterable[str], player_count: int) -> list[str]:
    """Return the keys of `TrainState.totals`. The last `player_count` are the players' returns."""
    names = ["return", "length", "shaping", *counters, *(f"shaping/{t}" for t in terms if t)]
    return [*(f"episode_{name}" for name in names), *(f"seat{i}" for i in range(player_count))]


def compute_episode_metrics(
    totals: Metrics, rollout: Rollout, rewards: Rewards, opponents: Sequence[str], axis: MeshAxes
) -> tuple[Metrics, Metrics]:
    """Return the updated `totals` [N], and their means over the ended episodes (NaN if none).

    In a game, the return and the shaping are those of player 0, or with opponents the learner's.
    """
    assignment = rollout.turns.assignment
    reward = expand_player_axis(rollout.reward, rollout.turns.player, rewards.task.shape[-1])
    player = assignment.player if assignment else jnp.zeros_like(rollout.turns.player)
    player_count = reward.shape[-1] if opponents else 0  # their returns determine the winner
    increments = [
        select_player(reward, player),
        jnp.ones_like(player),
        select_player(sum(rewards.shaping.values(), jnp.zeros_like(reward)), player),
        *rollout.counters.values(),
        *(select_player(term, player) for name, term in rewards.shaping.items() if name),
        *(reward[..., index] for index in range(player_count)),
    ]
    names = list_total_names(rollout.counters, rewards.shaping, player_count)
    running = accumulate_discounted(
        jnp.stack(increments, axis=1, dtype=jnp.float32),
        jnp.where(rollout.first, 0.0, 1.0)[:, None],
        jnp.stack([totals[name] for name in names]),
    )
    metric_count = len(names) - player_count
    count, means = _average_over_episodes(running[:, :metric_count], rollout.done, axis)
    metrics = {"episodes": count, **dict(zip(names, means, strict=False))}
    if rollout.infeasible is not None:
        is_feasible = ~rollout.infeasible[:, None]
        _, (metrics[FEASIBLE_RATE],) = _average_over_episodes(is_feasible, rollout.done, axis)
    if assignment:
        has_won = compute_margin(running[:, metric_count:].swapaxes(1, 2), player)[:, None] > 0
        for index, name in enumerate(opponents):
            is_counted = rollout.done & (assignment.opponent == index)
            count, (rate,) = _average_over_episodes(has_won, is_counted, axis)
            if name != SELF:
                metrics |= {f"episodes/{name}": count, WIN_RATE_PREFIX + name: rate}
    return dict(zip(names, running[-1], strict=True)), metrics


def _average_over_episodes(totals: Array, done: Array, axis: MeshAxes) -> tuple[Array, list[Array]]:
    """Return the count of `done` [T, N], and the K means of `totals` [T, K, N] where it is set."""
    count, sums = jax.lax.psum((done.sum(), jnp.where(done[:, None], totals, 0).sum((0, 2))), axis)
    # XLA divides a vector by multiplying with a reciprocal, which would turn 40 into 39.999996.
    return count, [jnp.where(count > 0, total / jnp.maximum(count, 1), jnp.nan) for total in sums]


def compute_batch_metrics(space: Space, rollout: Rollout, batch: Batch, axis: MeshAxes) -> Metrics:
    """Return the illegal action count, the legal action fraction and the explained variance."""
    decision = rollout.decision
    per_step = is_illegal(decision, rollout.illegal_flag), *space.count_choices(decision)
    counts = jnp.stack([jnp.broadcast_to(count, rollout.first.shape) for count in per_step])
    illegal_count, legal_count, choice_count = jax.lax.psum(counts.sum((1, 2)), axis)
    targets_and_errors = jnp.stack([batch.target, batch.target - batch.value], axis=-1)
    weight = None if batch.sample_weight is None else batch.sample_weight[..., None]
    variance, error_variance = Moments.from_batch(targets_and_errors, axis, weight).variance
    return {
        "illegal_actions": illegal_count.astype(jnp.int32),
        "legal_share": jnp.where(choice_count > 0, legal_count / choice_count, 1.0),
        "explained_variance": jnp.where(variance > 0, 1 - error_variance / variance, 0.0),
    }
