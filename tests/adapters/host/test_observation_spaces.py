"""The errors for unsupported observation spaces, and the wrappers that those errors recommend."""

import pkgutil
import re

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

from rlx.adapters import adapt
from tests.adapters.helpers import KEY

pettingzoo = pytest.importorskip("pettingzoo")

from pettingzoo.utils import conversions  # noqa: E402

from rlx.adapters.pettingzoo import pad_observations  # noqa: E402


class SamplerEnv(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class SamplerGame(pettingzoo.ParallelEnv):
    """Agent `i` observes samples of `observation_spaces[i]`."""

    metadata = {}  # noqa: RUF012
    render_mode = None

    def __init__(self, *observation_spaces):
        self.spaces = observation_spaces
        self.possible_agents = list(range(len(observation_spaces)))

    def observation_space(self, agent):
        return self.spaces[agent]

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {x: self.spaces[x].sample() for x in self.agents}, {x: {} for x in self.agents}

    def step(self, actions):
        observations, infos = self.reset()
        flags = dict.fromkeys(actions, False)
        return observations, dict.fromkeys(actions, 0), flags, flags, infos


def make_constant_space(*values, dtype=np.float32):
    return spaces.Box(np.array(values, dtype), np.array(values, dtype), dtype=dtype)


def test_text_observation_error_recommends_working_filter():
    space = spaces.Dict(
        direction=spaces.Discrete(4), image=spaces.Box(0, 1, (2,)), mission=spaces.Text(9)
    )
    with pytest.raises(ValueError, match=r'obs\["mission"\] is a Text') as caught:
        adapt(SamplerEnv, space=space)
    expression = str(caught.value).partition("a function that returns ")[2]
    env = adapt(lambda: eval(expression, {"gymnasium": gymnasium, "env": SamplerEnv(space)}))
    assert set(jax.eval_shape(env.reset, KEY)[1].obs) == {"direction", "image"}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (SamplerEnv(spaces.Text(9)), "obs is a Text: encode it as a Box or as categories$"),
        (
            SamplerEnv(spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Text(9)]))),
            r'obs\["a"\]\[1\] is a Text: .*drop it from observation_space$',
        ),
        (
            SamplerGame(spaces.Dict(a=spaces.Discrete(2), b=spaces.Sequence(spaces.Discrete(2)))),
            r'obs\["b"\] is a Sequence: .*drop it from observation_space$',
        ),
    ],
)
def test_observation_error_omits_inapplicable_filter(env, message):
    with pytest.raises(ValueError, match=message):
        adapt(env)


@pytest.mark.parametrize("convert", [lambda env: env, conversions.parallel_to_aec])
@pytest.mark.filterwarnings("ignore:.*equal")
def test_recommended_wrapper_pads_unequal_dict_observations(convert):
    def make_game():
        short_mask = make_constant_space(0, 1, dtype=np.int8)
        first = spaces.Dict(view=make_constant_space(5), action_mask=short_mask)
        second = spaces.Dict(
            view=make_constant_space(6, 7),
            extra=make_constant_space(8),
            action_mask=make_constant_space(1, 0, 1, dtype=np.int8),
        )
        return convert(SamplerGame(first, second, spaces.Dict(view=make_constant_space(9))))

    with pytest.raises(ValueError, match="must have the same observation_space") as caught:
        adapt(make_game)
    wrapper = pkgutil.resolve_name(re.search(r"as (\S+)\(env\) does", str(caught.value))[1])
    env = adapt(lambda: wrapper(make_game()))
    (state, ts), actual, step = jax.jit(env.reset)(KEY), [], jax.jit(env.step)
    for _ in range(4):
        actual.append([x.tolist() for x in (ts.obs["view"], ts.obs["extra"], ts.mask)])
        state, ts = step(KEY, state, ts.mask.argmax())
    expected = [[[5, 0], [0], [0, 1, 0]], [[6, 7], [8], [1, 0, 1]], [[9, 0], [0], [1, 1, 1]]]
    assert actual == [*expected, expected[0]]


@pytest.mark.parametrize(
    "pair",
    [
        (spaces.Box(1, 2, (2, 3)), spaces.Box(-3, -1, (4, 1), int)),
        (spaces.Box(1, 2, ()), spaces.Box(3, 4, ())),
        (spaces.MultiBinary(2), spaces.MultiBinary(5)),
        (spaces.MultiDiscrete([2], start=[4]), spaces.MultiDiscrete([3, 4], start=[-1, 2])),
        (spaces.Tuple([spaces.Discrete(2)]), spaces.Tuple([spaces.Discrete(3, start=4)] * 2)),
        (spaces.Dict(a=spaces.Box(1, 2, (2,))), spaces.Dict(b=spaces.Discrete(2, start=3))),
    ],
)
def test_pad_observations_returns_values_in_padded_space(pair):
    game = pad_observations(SamplerGame(*pair))
    for seed in range(8):
        for space in pair:
            space.seed(seed)
        assert all(obs in game.observation_space(0) for obs in game.reset()[0].values())


def test_space_error_recommends_no_wrapper_for_incompatible_spaces():
    game = SamplerGame(spaces.Dict(a=spaces.Discrete(2)), spaces.Dict(a=spaces.Box(0, 1, (2,))))
    with pytest.raises(ValueError, match=r"pad them to one space$"):
        adapt(game)
    with pytest.raises(ValueError, match=r"observation\['a'\] spaces cannot be padded"):
        pad_observations(game)
