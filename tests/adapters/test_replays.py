"""Replays that use the renderer of each suite."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from PIL import Image

import rlx
from tests.adapters.helpers import KEY


class FadeEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.image = np.zeros((8, 8, 3), np.uint8)
        return 0, {}

    def step(self, action):
        self.image += 50
        return 0, 0.0, self.image.max() == 150, False, {}

    def render(self):
        return self.image if self.render_mode == "rgb_array" else None


@pytest.mark.parametrize(
    ("make_env", "frame_count"),
    [
        (partial(rlx.adapters.adapt, FadeEnv), 4),
        (partial(rlx.make, "jumanji:TSP-v1", num_cities=4), 4),
        (partial(rlx.make, "gymnax:Catch-bsuite", rows=4), 4),
        (partial(rlx.make, "gymnax:Breakout-MinAtar", max_steps_in_episode=3), 4),
        (partial(rlx.make, "pgx:minatar-breakout", time_limit=3), 4),
    ],
)
def test_write_replay_writes_gif(make_env, frame_count, tmp_path):
    (path,) = make_env().write_replay(
        partial(rlx.ppo.play, policy="random", key=KEY), tmp_path / "x", 8
    )
    with Image.open(path) as gif:
        assert frame_count <= gif.n_frames <= frame_count + 1


def test_write_replay_writes_animated_svg_for_board_game(tmp_path):
    env, play = rlx.make("pgx:tic_tac_toe"), partial(rlx.ppo.play, policy="random", key=KEY)
    (path,) = env.write_replay(play, tmp_path / "x", 8)
    assert path.read_text().count('class="frame"') == len(play(env))
