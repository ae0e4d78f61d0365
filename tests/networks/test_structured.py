"""The size-independent networks `Entities` and `Board`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.networks import Board, Entities
from rlx.spaces import Dependent, Discrete, Each, Joint, MultiDiscrete

pytestmark = pytest.mark.usefixtures("full_precision")

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def sample_normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def combine_heads(space):
    return space.with_parametrization(scaled=True, combined=True)


def make_apply_function(network, obs, space):
    """Return `network` with random weights, as a function of one observation and a space."""

    def add_batch_axis(obs):
        return jax.tree.map(lambda x: np.asarray(x)[None], obs)

    network = network.fitted(add_batch_axis(obs), space)
    shapes = jax.eval_shape(lambda: network.init(KEY, add_batch_axis(obs), space))
    params = jax.tree.map(lambda x: sample_normal(*x.shape) / np.sqrt(x.shape[0]), shapes)
    apply = jax.jit(network.apply, static_argnums=2)
    return lambda obs, space: [np.asarray(x[0]) for x in apply(params, add_batch_axis(obs), space)]


def test_entities_is_permutation_equivariant_and_ignores_padding():
    def make_obs(jobs, machines, times, current):
        return {"jobs": jobs, "machines": machines, "times": times, "current": np.int32(current)}

    jobs, machines, times = sample_normal(5, 4), sample_normal(3, 2), sample_normal(5, 3)
    network = make_apply_function(
        Entities(), make_obs(jobs, machines, times, 1), combine_heads(Joint((5, 3)))
    )
    logits, value = network(make_obs(jobs, machines, times, 1), combine_heads(Joint((5, 3))))
    logits = logits.reshape(5, 3)
    assert np.ptp(logits, axis=0).min() > 1e-3 and np.ptp(logits, axis=1).min() > 1e-3

    rows, columns = [3, 0, 1, 4, 2], [2, 0, 1]
    shuffled = make_obs(jobs[rows], machines[columns], times[rows][:, columns], rows.index(1))
    expected = [logits[rows][:, columns].ravel(), value]
    chex.assert_trees_all_close(
        network(shuffled, combine_heads(Joint((5, 3)))), expected, atol=1e-4
    )

    padded_times = sample_normal(7, 4)  # pairs with a padding item must be ignored
    padded_times[:5, :3] = times
    padded = make_obs(
        np.pad(jobs, ((0, 2), (0, 0))), np.pad(machines, ((0, 1), (0, 0))), padded_times, 1
    )
    padded_logits, padded_value = network(padded, combine_heads(Joint((7, 4))))
    chex.assert_trees_all_close(
        (padded_logits.reshape(7, 4)[:5, :3], padded_value), (logits, value), atol=1e-4
    )


def test_entities_ignores_values_of_marked_padding():
    network = Entities(coordinates="at")
    obs = {"at": sample_normal(6, 2), "present": np.arange(6) < 4, "fuel": np.float32(1)}
    apply = make_apply_function(network, obs, Discrete(7))  # the last action selects no item
    logits, value = apply(obs, Discrete(7))
    unpadded = apply(obs | {"at": obs["at"][:4], "present": np.ones(4, bool)}, Discrete(5))
    chex.assert_trees_all_close(unpadded, [logits[[0, 1, 2, 3, 6]], value], atol=1e-4)


def test_entities_maps_short_multi_discrete_to_items():
    items, space = sample_normal(5, 3), combine_heads(MultiDiscrete((2,) * 5))
    network = make_apply_function(Entities(), items, space)
    logits, reversed_logits = (network(x, space)[0].reshape(5, 2) for x in (items, items[::-1]))
    np.testing.assert_allclose(reversed_logits, logits[::-1], atol=1e-4)
    assert np.ptp(logits, axis=0).min() > 1e-3
    assert jax.jit(lambda: space.sample(KEY, (np.zeros(2, bool),) * 5).dead_end)()


class Auction(rlx.Env):
    """Select the lot with the largest value minus price. The last lots may be padding."""

    lots: int = rlx.static(20)

    @property
    def action_space(self):
        return Discrete(self.lots)

    def reset(self, key):
        table = jax.random.randint(key, (self.lots, 2), 1000, 2000)
        present = jnp.arange(self.lots) < 3 + table[0, 0] % self.lots
        table *= present[:, None]
        return table, rlx.TimeStep({"lots": table, "budget": jnp.float32(7)}, present)

    def step(self, key, table, action):
        gain = jnp.where(table[:, 0] > 0, table[:, 0] - table[:, 1], -9999)
        return table, self.reset(key)[1].replace(
            reward=(gain[action] - gain.max()) / 100, terminated=True
        )


def test_entities_generalizes_to_more_items_and_excludes_padding_from_moments():
    ppo = rlx.PPO(Auction(), network=Entities(), total_steps=40_000, normalize_obs=True)
    policy = ppo.policy(ppo.train(KEY)[0])
    np.testing.assert_allclose(policy.obs_moments["lots"].mean, [1500, 1500], rtol=0.01)
    regret = -rlx.evaluate(Auction(50), policy, KEY, 200, greedy=True).returns.mean()

    def select_highest_value(key, obs, mask):
        return obs["lots"][:, 0].argmax()

    assert regret < 0.1 * -rlx.evaluate(Auction(50), select_highest_value, KEY, 200).returns.mean()
    assert "--network entities" in rlx.check(Auction(), episodes=1).advice


class ConstantFeature(rlx.Env):
    """Three items with the same size, followed by `padding` all-zero ones."""

    padding: int = rlx.static(0)
    action_space = property(lambda self: Discrete(3 + self.padding))

    def reset(self, key):
        present = jnp.arange(3 + self.padding) < 3
        obs = {"size": 4.0 * present, "open": jnp.arange(3 + self.padding) < 1}
        return 0, rlx.TimeStep(obs, present)

    def step(self, key, state, action):
        return self.reset(key)


@pytest.fixture(scope="module")
def constant_feature_policy():
    ppo = rlx.PPO(ConstantFeature(), network=Entities(), normalize_obs=True)
    return ppo.policy(ppo.init(KEY))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_entities_keeps_item_equal_to_mean(constant_feature_policy, precision):
    policy, env = constant_feature_policy.replace(precision=precision), ConstantFeature(padding=2)
    obs = env.reset(KEY)[1].obs
    policy = policy.bind_env(env, obs)
    assert policy.obs_moments["size"].mean == 4
    # With the mean moved slightly, no normalized feature is 0, and the outputs hardly change.
    moments = policy.obs_moments["size"]._replace(mean=jnp.float32(4 - 1e-5))
    reference = policy.replace(obs_moments=policy.obs_moments | {"size": moments})
    np.testing.assert_allclose(policy.value(obs), reference.value(obs), atol=1e-3)
    unpadded = jax.tree.map(lambda x: x[:3], obs)
    value = policy.bind_env(ConstantFeature(), unpadded).value(unpadded)
    np.testing.assert_allclose(policy.value(obs), value, atol=1e-3)
    # Stored runs turn `raw_padding` off, and every item is then padding.
    stored = policy.replace(network=policy.network.clone(raw_padding=False))
    assert stored.value(obs) == stored.value(jax.tree.map(jnp.zeros_like, obs)) != value


def make_shapes(**leaves):
    return {name: jax.ShapeDtypeStruct((1, *shape), np.float32) for name, shape in leaves.items()}


@pytest.mark.parametrize(
    ("obs", "space", "actions"),
    [
        (make_shapes(x=(6, 7, 2)), Discrete(7), "columns"),
        (make_shapes(x=(6, 7)), Discrete(6), "rows"),
        (make_shapes(x=(8, 8, 2)), Discrete(65), "cells"),
        (make_shapes(x=(8, 8, 3)), Discrete(64 * 73), "cells"),
        (make_shapes(x=(5, 5), fuel=(3,)), Discrete(4), "-"),
        (make_shapes(x=(9, 9)), combine_heads(Joint((9, 9, 9))), "rows columns -"),
        (make_shapes(x=(6, 7)), Dependent((6, 7), None), "rows columns"),
        (make_shapes(x=(4, 4, 5)), Each(MultiDiscrete((4, 6)), 16), "cells - cells -"),
        (make_shapes(x=(4, 4, 5)), combine_heads(MultiDiscrete((2,) * 16)), "cells -"),
        (make_shapes(x=(5, 5, 5)), MultiDiscrete((4, 6) * 25), "cells - cells -"),
    ],
)
def test_board_infers_actions_from_shapes(obs, space, actions):
    network = Board().fitted(obs, space)
    assert network.actions == actions
    outputs, _ = jax.eval_shape(lambda obs: network.init_with_output(KEY, obs, space), obs)
    chex.assert_shape(outputs, [(1, space.num_logits), (1,)])


def test_board_logits_align_with_cells_at_any_size():
    network = make_apply_function(Board(kernels=(1,)), sample_normal(3, 4, 2), Discrete(13))
    grid = np.zeros((5, 7, 2), np.float32)
    baseline = network(grid, Discrete(36))[0]
    grid[1, 5] = 9
    assert np.abs(network(grid, Discrete(36))[0] - baseline)[:35].argmax() == 1 * 7 + 5


@pytest.mark.parametrize(
    ("network", "obs", "space", "message"),
    [
        (Board(), make_shapes(x=(5,)), Discrete(5), "needs an observation of shape"),
        (Board(), make_shapes(x=(5, 5)), Discrete(5), "the rows, the columns or neither"),
        (Board(actions="cell"), make_shapes(x=(5, 5)), Discrete(25), "did you mean 'cells'"),
        (
            Board(actions="rows rows"),
            make_shapes(x=(5, 5)),
            Discrete(5),
            "item type or '-' for each axis",
        ),
        (Board(), make_shapes(x=(3, 8, 8)), Discrete(64), "channels last"),
        (Entities(), make_shapes(x=(10, 4)), Discrete(30), "a multiple of the 10 items"),
        (Entities(), make_shapes(x=(5,)), Discrete(3), "one row per item"),
        (Entities(), make_shapes(a=(4, 2), b=(4, 3)), Joint((4, 4)), "one item type or two"),
        (Entities(layout="xs[a]"), make_shapes(x=(5, 2)), Discrete(5), "did you mean 'x'"),
        (Entities(layout="x"), make_shapes(x=(5, 2)), Discrete(5), "words such as"),
        (Entities(layout="x[a] y[a]"), make_shapes(x=(5, 2), y=(4,)), Discrete(5), "one entry per"),
        (
            Entities(actions="x"),
            make_shapes(x=(5, 2)),
            Discrete(3),
            "has 5 items, to an axis of size 3",
        ),
    ],
)
def test_network_rejects_ambiguous_or_invalid_layout(network, obs, space, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda obs: network.init(KEY, obs, space), obs)
