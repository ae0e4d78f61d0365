"""The `train`, `tune` and `resume` commands."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

from rlx import runs
from rlx.backend.cpu.cores import count_usable_cores, request_cpu_devices
from rlx.cli.arguments import (
    AgentNames,
    ExplicitFlags,
    KeyValuePairs,
    RepeatedFlag,
    StartTime,
    parse_pairs,
    parse_range,
    parse_sweep_values,
)
from rlx.ppo import Settings
from rlx.runs.config.schema import COMPONENTS, Config, Options, merge_layers, read_toml
from rlx.runs.engine.devices import configure_cpu_devices
from rlx.runs.storage.run_directory import read_config


class _UncheckedSettings(Settings):
    """The settings of the trainer. The environment's preset may override these defaults."""

    def __post_init__(self) -> None:
        """Skip validation, which follows the merge with the preset and the config file."""


@dataclasses.dataclass(frozen=True)
class _ComponentFlags:
    """The arguments of the components, the cost limits, the extensions and the opponents."""

    env_arg: KeyValuePairs = ()
    """An argument of the environment."""
    network_arg: KeyValuePairs = ()
    """A field of the network, such as hidden=128,128."""
    optimizer_arg: KeyValuePairs = ()
    """An argument of the optimizer, such as weight_decay=0.01."""
    schedule_arg: KeyValuePairs = ()
    """An argument of the schedule, such as warmup_steps=100."""
    extension: Annotated[RepeatedFlag, arg(metavar="NAME")] = ()
    """An extension of PPO: reference_kl, group_baseline, or your own as my_file.py:Class."""
    extension_arg: KeyValuePairs = ()
    """A field of an extension, such as weight=0.1 or, if ambiguous, reference_kl.weight=0.1."""
    cost_limit: KeyValuePairs = ()
    """An upper limit on the mean episode sum of one of ENV's counters, such as fuel=4."""
    opponent: AgentNames = ()
    """Append to --opponents: self, past, a named agent of ENV, a run, or my_file.py:function."""


def _collect_options(
    env: str | None, flags: _ComponentFlags, run: Options, ppo: Settings, explicit: frozenset[str]
) -> dict[str, Any]:
    """Return the config keys that the command line sets."""
    values = dataclasses.asdict(run) | dataclasses.asdict(ppo)
    tables = {f"{x}_args": parse_pairs(getattr(flags, f"{x}_arg")) for x in COMPONENTS}
    tables["cost_limits"] = parse_pairs(flags.cost_limit)
    opponents = flags.opponent and (*run.opponents, *flags.opponent)
    names = {"env": env, "extensions": flags.extension, "opponents": opponents}
    options = {name: value for name, value in values.items() if name in explicit}
    return options | tables | {key: value for key, value in names.items() if value}


def train_run(
    env: Annotated[Positional[str | None], arg(metavar="ENV")] = None,
    *,
    out: Path | None = None,
    config: Path | None = None,
    sweep: KeyValuePairs = (),
    stop_at: int | None = None,
    quiet: bool = False,
    components: _ComponentFlags,
    run: Options,
    ppo: _UncheckedSettings,
    explicit_flags: ExplicitFlags = frozenset(),
) -> None:
    """Train on an environment. Flags override the config file, which overrides the preset.

    Args:
        env: A name from `rlx list`, or your own as my_module:MyEnv or my_env.py:MyEnv.
        out: The run directory. By default, a new one under runs/.
        config: A TOML file with any of these options, such as another run's config.toml.
        sweep: The values to train with for every seed, such as gamma=0.9,0.99, env.slip=0,0.2 or
            extension.weight=0,0.1.
        stop_at: Save and stop after this many steps. `rlx resume` continues the run.
        quiet: Print no progress and no summary.
    """
    options = _collect_options(env, components, run, ppo, explicit_flags)
    options["sweep"] = parse_pairs(sweep, parse_sweep_values)
    file_layer = read_toml(config) if config else {}
    configure_cpu_devices(Config.from_layer(merge_layers(file_layer, options)))
    runs.train(out=out, config=config, stop_at=stop_at, quiet=quiet, **options)


def tune_run(
    env: Annotated[Positional[str | None], arg(metavar="ENV")] = None,
    *,
    seconds: float = 300.0,
    out: Path | None = None,
    config: Path | None = None,
    range: KeyValuePairs = (),
    quiet: bool = False,
    components: _ComponentFlags,
    run: Options,
    ppo: _UncheckedSettings,
    explicit_flags: ExplicitFlags = frozenset(),
    start_time: StartTime = 0.0,
) -> None:
    """Search for the best settings, then train a run of --total-steps with them.

    The search starts from the preset and the config file. Settings in flags stay fixed.

    Args:
        env: A name from `rlx list`, or your own as my_module:MyEnv or my_env.py:MyEnv.
        seconds: The time limit, which includes start-up, compilation and the final run.
        out: The run directory. By default, a new one under runs/. If it holds an unfinished
            search, that search continues.
        config: A TOML file with the starting settings.
        range: The values to search for one setting: an interval such as learning_rate=1e-4:1e-2,
            or a list such as num_epochs=2,4,8 or network=mlp,recurrent.
        quiet: Print no progress and no summary.
    """
    options = _collect_options(env, components, run, ppo, explicit_flags)
    request_cpu_devices(count_usable_cores())
    ranges = parse_pairs(range, parse_range)
    runs.tune(
        out=out,
        seconds=seconds,
        ranges=ranges,
        config=config,
        quiet=quiet,
        start_time=start_time,
        **options,
    )


def resume_run(
    dir: Positional[Path],
    stop_at: int | None = None,
    devices: int | None = None,
    memory_limit: float | None = None,
    quiet: bool = False,
) -> None:
    """Resume a run from its newest valid checkpoint, with the results of an uninterrupted run.

    Args:
        dir: The run directory.
        stop_at: Save and stop again at this step count.
        devices: The maximum number of devices, which overrides the config.
        memory_limit: The GiB to use on each device, which overrides the config.
        quiet: Print no progress and no summary.
    """
    config = read_config(dir)[0]
    configure_cpu_devices(dataclasses.replace(config, devices=devices or config.devices))
    runs.resume(dir, stop_at=stop_at, devices=devices, memory_limit=memory_limit, quiet=quiet)
