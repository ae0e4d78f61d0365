"""Flexible job-shop scheduling: each operation can run on one of several machines."""

from rlx_envs.flexible_jobshop.env import FlexibleJobShop, flexible_job_shop
from rlx_envs.flexible_jobshop.instance import Instance, sample_instance
from rlx_envs.flexible_jobshop.network import PairScorer
from rlx_envs.flexible_jobshop.parsing import read_instance
from rlx_envs.flexible_jobshop.rules import Schedule

__all__ = [
    "FlexibleJobShop",
    "Instance",
    "PairScorer",
    "Schedule",
    "flexible_job_shop",
    "read_instance",
    "sample_instance",
]
