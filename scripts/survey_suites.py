"""Check and train the environments of gymnax, pgx and jumanji. `--help` lists the subcommands."""

import tyro

from experiments.survey_suites import survey_environments, train_presets

if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"survey": survey_environments, "learn": train_presets})
