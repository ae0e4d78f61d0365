"""The PPO trainer. It is pure and jittable: it writes no files and prints nothing.

`trainer.py` has the public class, and `run_update` in `update.py` is the algorithm.
"""

from rlx.policy.evaluation import play
from rlx.ppo.advantages import gae
from rlx.ppo.batch import Batch
from rlx.ppo.extension import Extension
from rlx.ppo.failures import describe_fault
from rlx.ppo.loss import clipped_policy_loss
from rlx.ppo.parallel import DataParallel
from rlx.ppo.rollout import Rollout
from rlx.ppo.settings import Settings
from rlx.ppo.state import TrainState
from rlx.ppo.trainer import PPO

__all__ = [
    "PPO",
    "Batch",
    "DataParallel",
    "Extension",
    "Rollout",
    "Settings",
    "TrainState",
    "clipped_policy_loss",
    "describe_fault",
    "gae",
    "play",
]
