"""Run a µRTS experiment. `python scripts/microrts.py NAME --help` lists its arguments."""

import tyro

from experiments.microrts import ablation, bots, play, speed

if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"play": play.main, "speed": speed.main, "bots": bots.main, "ablation": ablation.main}
    )
