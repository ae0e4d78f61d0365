import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rlx
from rlx_envs import microrts
from rlx_envs.microrts import slots

KEY = jax.random.key(0)


@pytest.mark.presets
def test_side_network_is_rotation_equivariant(full_precision):
    env, network = rlx.make("MicroRTS-8x8"), microrts.SideNetwork()
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(env.view, env.start, 0)[0]
    obs = jax.tree.map(lambda x: rng.random((1, *x.shape), np.float32), shapes)
    rotated = obs | {name: np.roll(obs[name], 1, 2) for name in ("near", "sides")}
    batch = jax.tree.map(lambda *x: np.concatenate(x), obs, rotated)
    (logits, _), _ = jax.jit(lambda: network.init_with_output(KEY, batch, env.action_space))()
    idle_logits, side_logits = np.split(
        np.reshape(logits, (2, env.slots, -1)), [slots.NUM_IDLE_CHOICES], -1
    )
    assert_allclose(idle_logits[1], idle_logits[0], atol=1e-6)
    assert_allclose(side_logits[1], np.roll(side_logits[0], slots.CHOICES_PER_SIDE, -1), atol=1e-6)
    assert not np.allclose(side_logits[1], side_logits[0], atol=1e-3)


@pytest.mark.presets
def test_preset_trains_against_active_bots():
    env = rlx.make("MicroRTS-8x8")
    _, metrics = jax.eval_shape(rlx.PPO(env, **env.preset).train, KEY)
    bots = {name.partition("/")[2] for name in metrics if name.startswith("win_rate/")}
    assert bots == set(env.named_players) - {"passive"}
