"""Job-shop scheduling: the agent dispatches operations; the reward is the negative makespan."""

from rlx_envs.jobshop.dispatch_rules import DISPATCH_RULES, follow_rule
from rlx_envs.jobshop.env import JobShop, job_shop
from rlx_envs.jobshop.instance import Instance, sample_instance
from rlx_envs.jobshop.network import JobScorer
from rlx_envs.jobshop.parsing.instance_file import read_instance
from rlx_envs.jobshop.rules import Schedule

__all__ = [
    "DISPATCH_RULES",
    "Instance",
    "JobScorer",
    "JobShop",
    "Schedule",
    "follow_rule",
    "job_shop",
    "read_instance",
    "sample_instance",
]
