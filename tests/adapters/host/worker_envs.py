"""Environments and module data for worker tests.

Every worker group imports this module, so it must not import pytest or initialize a JAX backend.
"""

import multiprocessing
import os
import random
import re
import time

import gymnasium
import numpy as np

SEEDED_GENERATOR = np.random.default_rng(0)
LEGACY_GENERATOR = np.random.RandomState(0)
PYTHON_GENERATOR = random.Random(0)
LEVEL = 1
FAILURE_MODE = None
IS_CONNECTED, IS_DOUBLED, CONNECTION = False, False, None


class Settings:
    def __init__(self, level):
        self.level = level


SETTINGS = Settings(1)
TABLE = {"level": 1, "pattern": re.compile("a")}


class WalkEnv(gymnasium.Env):
    """A masked random walk, whose step fails if `FAILURE_MODE` is set."""

    observation_space = gymnasium.spaces.Box(-99, 99, (1,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.integers(3)
        return np.float32([self.position]), {}

    def step(self, action):
        if FAILURE_MODE == "exit":
            os._exit(7)
        if FAILURE_MODE == "exception":
            raise KeyError("injected")
        self.position += action + self.np_random.integers(2)
        return np.float32([self.position]), -1.0, self.position > 6, False, {}

    def action_masks(self):
        return np.arange(3) != self.position % 3


class ProbeEnv(gymnasium.Env):
    """Each observation is the result of `read_value()`."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, ())
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, read_value):
        self.read_value = read_value

    def reset(self, *, seed=None, options=None):
        return np.array(self.read_value(), np.float32), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


class CounterEnv(gymnasium.Env):
    """Truncates after 2 steps. Each info is `make_info(step_count)`."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, make_info):
        self.make_info = make_info

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, self.make_info(0)

    def step(self, action):
        self.step_count += 1
        return 0, 0.0, False, self.step_count == 2, self.make_info(self.step_count)


def sample_module_generator(name):
    return globals()[name].random()


def sum_assigned_values():
    return LEVEL + ProbeEnv.offset + int(os.environ["PROBE_OFFSET"])


def sum_nested_levels():
    return SETTINGS.level + TABLE["level"]


def read_lazy_connection():
    global IS_CONNECTED, CONNECTION
    if not IS_CONNECTED:
        IS_CONNECTED, CONNECTION = True, (5 for _ in range(9))
    return next(CONNECTION) * (1 + IS_DOUBLED)


def terminate_child_process():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    child.start()
    child.terminate()
    child.join()
    return child.exitcode
