"""Reproduce the shaping paper (Ng, Harada and Russell, ICML 1999), and repeat it with PPO.

    python scripts/reproduce_shaping.py                # all three parts
    python scripts/reproduce_shaping.py --parts sarsa

Each part prints a table and writes a figure.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter

import rlx
from experiments.tables import print_table
from rlx_envs.grid import Flags, GridState, GridWorld

Part = Literal["sarsa", "ppo", "circling"]

# The potentials to compare, as weights of the environment's potentials. The last is the baseline.
GRID_POTENTIALS = {"distance": {"distance": 1.0}, "half distance": {"distance": 0.5}, "none": {}}
FLAG_POTENTIALS = {"distance": {"distance": 1.0}, "subgoal": {"subgoal": 1.0}, "none": {}}
COLORS = ("tab:blue", "tab:orange", "tab:gray")

SARSA_EPISODES = {GridWorld(10): 1000, GridWorld(50): 10_000, Flags(): 2000}
PPO_SETTINGS: dict[str, tuple[GridWorld, dict[str, Any]]] = {
    "10x10": (GridWorld(10), {"total_steps": 20_000}),
    "50x50": (GridWorld(50), {"total_steps": 50_000}),
    "50x50, λ = 1": (GridWorld(50), {"total_steps": 50_000, "gae_lambda": 1.0}),
    "50x50, λ = 0.8": (GridWorld(50), {"total_steps": 50_000, "gae_lambda": 0.8}),
    "50x50, goal reward": (GridWorld(50, "goal"), {}),
    "flags": (Flags(), {}),
}
SOLVED_RATIO = 1.3  # the maximum ratio of the episode length to its optimum


@dataclass(frozen=True)
class Study:
    """Reproduce the shaping paper with Sarsa and with PPO, and show reward hacking of a bonus."""

    parts: tuple[Part, ...] = ("sarsa", "ppo", "circling")
    """The experiments to run."""
    runs: int = 40
    """The number of Sarsa runs for each curve."""
    seeds: int = 16
    """The number of PPO runs for each curve."""
    out: Path = Path("results/shaping")
    """The output directory for the figures."""


def make_potentials(env: GridWorld) -> dict[str, Callable[[GridState], Any]]:
    """Return the potentials to compare. They differ only in their leaves, so PPO compiles once."""
    weights_by_label = FLAG_POTENTIALS if isinstance(env, Flags) else GRID_POTENTIALS
    return {
        label: rlx.shaping.weighted_sum(
            **{name: (weights.get(name, 0.0), term) for name, term in env.potentials.items()}
        )
        for label, weights in weights_by_label.items()
    }


def compute_optimal_steps(env: GridWorld) -> float:
    """Return the expected number of steps to the goal of `env` under an optimal policy."""
    mdp = env.replace(reward="step").mdp()
    return float(-mdp.start @ rlx.tabular.solve(mdp).values)


def format_speedup(baseline: np.ndarray, costs: np.ndarray, average: Callable[..., Any]) -> str:
    """Return `average(baseline) / average(costs)`, with a 95% percentile bootstrap interval."""
    rng = np.random.default_rng(0)
    resampled_baseline, resampled_costs = (
        average(rng.choice(samples, (10_000, len(samples))), axis=1)
        for samples in (baseline, costs)
    )
    low, high = np.percentile(resampled_baseline / resampled_costs, [2.5, 97.5])
    return f"{average(baseline) / average(costs):.2f} ({low:.2f} to {high:.2f})"


def annotate_axes(axes: Axes, env: GridWorld, title: str, x_label: str) -> None:
    """Draw the optimal episode length of `env` on `axes`, and add the labels and the legend."""
    axes.axhline(compute_optimal_steps(env), color="black", linestyle=":", label="optimum")
    axes.set(title=title, xlabel=x_label, ylabel="steps to the goal", yscale="log")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:.0f}")
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.4)))
    axes.legend(frameon=False, fontsize="small")


def compute_sarsa_lengths(
    env: GridWorld, potential: Callable[[GridState], Any], episodes: int, runs: int
) -> np.ndarray:
    """Return the episode lengths of Sarsa with the paper's ε and step size, [runs, episodes]."""
    mdp = env.mdp()
    mdp = mdp.with_bonus(mdp.shaping(sum(jax.vmap(potential)(env.states()).values())))

    def run_seed(seed: int) -> np.ndarray:
        # Millions of small sequential steps run much faster on a CPU than on an accelerator.
        with jax.default_device(jax.devices("cpu")[0]):
            return np.asarray(rlx.tabular.sarsa(mdp, jax.random.key(seed), episodes).lengths[0])

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        return np.array([run_seed(0), *executor.map(run_seed, range(1, runs))], float)


def run_sarsa_experiment(study: Study) -> Figure:
    """Run the paper's Sarsa experiments, print their table and return their figure."""
    figure, rows = Figure((12, 3.4), layout="constrained"), []
    for axes, (env, episodes) in zip(figure.subplots(1, 3), SARSA_EPISODES.items(), strict=True):
        title = "flags" if isinstance(env, Flags) else f"{env.size}x{env.size}"
        curves = {
            label: compute_sarsa_lengths(env, potential, episodes, study.runs)
            for label, potential in make_potentials(env).items()
        }
        for color, (label, lengths) in zip(COLORS, curves.items(), strict=True):
            binned, totals = lengths.mean(0).reshape(200, -1).mean(1), lengths.sum(1)
            axes.plot((np.arange(200) + 0.5) * episodes / 200, binned, color, label=label)
            speedup = (
                "" if label == "none" else format_speedup(curves["none"].sum(1), totals, np.mean)
            )
            first_and_last = f"{lengths[:, :10].mean():,.0f}", f"{lengths[:, -100:].mean():,.0f}"
            rows.append(
                [title, f"{episodes:,}", label, *first_and_last, f"{totals.mean():,.0f}", speedup]
            )
        annotate_axes(axes, env, f"Sarsa, {title}", "episode")
    header = [
        "environment",
        "episodes",
        "potential",
        "first 10",
        "last 100",
        "total steps",
        "speedup",
    ]
    print_table(header, rows)
    return figure


@jax.jit
def compute_ppo_lengths(trainer: rlx.PPO, keys: Array) -> Array:
    """Return each update's mean episode length, [seeds, updates], or NaN if no episode ended."""
    return jax.vmap(trainer.train)(keys)[1]["episode_length"]


def run_ppo_experiment(study: Study) -> Figure:
    """Compare the potentials with the PPO presets, print the table and return the figure."""
    figure, rows = Figure((12, 6.4), layout="constrained"), []
    keys = jax.random.split(jax.random.key(0), study.seeds)
    for axes, title in zip(figure.subplots(2, 3).flat, PPO_SETTINGS, strict=True):
        env, settings = PPO_SETTINGS[title]
        target, costs, solved_counts = SOLVED_RATIO * compute_optimal_steps(env), {}, {}
        for color, (label, potential) in zip(COLORS, make_potentials(env).items(), strict=True):
            trainer = rlx.PPO(env, potential=potential, **(env.preset | settings))
            lengths = np.asarray(compute_ppo_lengths(trainer, keys))
            steps = trainer.batch_size * np.arange(1, trainer.num_updates + 1)
            costs[label] = np.where(lengths <= target, steps, steps[-1]).min(1)
            solved_counts[label] = (lengths <= target).any(1).sum()
            for seed, curve in enumerate(lengths):
                is_valid, name = ~np.isnan(curve), None if seed else label
                axes.plot(
                    steps[is_valid], curve[is_valid], color, alpha=0.5, linewidth=0.8, label=name
                )
        for label, cost in costs.items():
            # The cost of a run that never reaches the target is its total step count.
            prefix = "over " if 2 * solved_counts[label] <= study.seeds else ""
            median = f"{prefix}{np.median(cost):,.0f}"
            speedup = "" if label == "none" else format_speedup(costs["none"], cost, np.median)
            rows.append([title, label, f"{solved_counts[label]} of {study.seeds}", median, speedup])
        annotate_axes(axes, env, f"PPO, {title}", "training steps")
    print_table(
        ["setting", "potential", "seeds that reach the target", "median steps", "speedup"], rows
    )
    return figure


class ApproachBonusGridWorld(GridWorld):
    """A grid with a bonus of 0.1 for each step toward the goal, and no penalty for moving away."""

    @jax.jit
    def step(self, key: Array, state: GridState, action: Array) -> tuple[GridState, rlx.TimeStep]:
        next_state, ts = super().step(key, state, action)
        closeness = self.potentials["distance"]
        bonus = 0.1 * (closeness(next_state) > closeness(state))
        return next_state, ts.replace(reward=ts.reward + bonus)


def run_circling_experiment(study: Study) -> Figure:
    """Compare the approach bonus with the distance potential, and plot one trajectory of each."""
    env = GridWorld(10, "goal", slip=0.0)
    trainers = {
        "bonus for getting closer": rlx.PPO(
            ApproachBonusGridWorld(10, "goal", slip=0.0), **env.preset
        ),
        "distance potential": rlx.PPO(env, potential="distance", **env.preset),
    }
    figure, rows, key = Figure((8, 4.6), layout="constrained"), [], jax.random.key(0)
    for axes, (label, trainer) in zip(figure.subplots(1, 2), trainers.items(), strict=True):
        states, _ = jax.jit(jax.vmap(trainer.train))(jax.random.split(key, study.seeds))
        policies = jax.vmap(trainer.policy)(states)
        results = jax.jit(jax.vmap(lambda policy: rlx.evaluate(env, policy, key)))(policies)
        rows.append([label, f"{results.returns.mean():.1%}", f"{results.lengths.mean():.0f}"])
        history = rlx.ppo.play(env, jax.tree.map(lambda leaf: leaf[0], policies), key)
        path = np.array([state.position for state, _ in history], float)
        path += np.random.default_rng(0).uniform(-0.15, 0.15, path.shape)  # jitter separates cycles
        axes.plot(path[:, 1], path[:, 0], linewidth=0.9)
        for letter, (row, column) in (("S", (env.size - 1, 0)), ("G", env.waypoints[-1])):
            axes.text(column, row, letter, size="x-large", weight="bold", ha="center", va="center")
        edges = np.arange(env.size + 1) - 0.5
        axes.set(title=f"{label}: {len(path) - 1} steps", aspect=1, xticks=edges, yticks=edges)
        axes.set(xlim=edges[[0, -1]], ylim=edges[[-1, 0]])
        axes.tick_params(length=0, labelbottom=False, labelleft=False)
        axes.grid(color="0.9")
    print_table(["trained with", "episodes that reach the goal", "mean length"], rows)
    return figure


def main(study: Study) -> None:
    """Run each of `study.parts`, and save its figure in `study.out`."""
    if min(study.runs, study.seeds) < 1:
        raise SystemExit(
            f"--runs and --seeds must be at least 1, got {study.runs} and {study.seeds}"
        )
    study.out.mkdir(parents=True, exist_ok=True)
    experiments = {
        "sarsa": run_sarsa_experiment,
        "ppo": run_ppo_experiment,
        "circling": run_circling_experiment,
    }
    for part in study.parts:
        path = study.out / f"shaping-{part}.png"
        experiments[part](study).savefig(path, dpi=90)
        print(f"Wrote {path}\n", flush=True)
