import gymnasium
import numpy as np
import pytest

import rlx
from tests.runs.tiny import BATCH_SIZE, Corridor

pytestmark = pytest.mark.usefixtures("without_curve")


class FiveStepEnv(gymnasium.Env):
    """A host environment whose episodes terminate after 5 steps."""

    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Dict(
        {name: gymnasium.spaces.Box(0, 9, ()) for name in ("cell", "time")}
    )

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._get_obs(), {}

    def step(self, action):
        self.time += 1
        return self._get_obs(), float(action), self.time == 5, False, {}

    def action_masks(self):
        return np.array([True, True, False])

    def _get_obs(self):
        return {"cell": np.array(0, np.float32), "time": np.array(self.time, np.float32)}


def test_host_env_trains_seeds_sequentially_and_resumes_with_new_episodes(tmp_path):
    options = Corridor().preset | {"total_steps": 2 * BATCH_SIZE, "seeds": 2}
    rlx.runs.train(f"{__file__}:FiveStepEnv", tmp_path, stop_at=BATCH_SIZE, quiet=True, **options)
    run = rlx.runs.resume(tmp_path, quiet=True)

    # If episodes continued from step 8, each environment would end two in the second update.
    rows = [
        (row["seed"], row["update"], row["episodes"], row["episode_length"])
        for row in run.metrics()
    ]
    assert rows == [(0, 1, 4, 5), (1, 1, 4, 5), (0, 2, 4, 5), (1, 2, 4, 5)]
    kernels = [run.policy(index).params["Dense_0"]["kernel"] for index in range(2)]
    assert not np.array_equal(*kernels)
    assert run.checkpoints(1) == [BATCH_SIZE, 2 * BATCH_SIZE]
