"""Computes the outputs in format_2/pinned.json. It uses only the public API of format 2."""

import jax
import numpy as np


def compute_outputs(run, checkpoint):
    """Return the sampled actions, raw logits and values of four seeded steps, as flat lists."""
    env, policy = run.env, run.policy(0, checkpoint)
    outputs = {"actions": [], "logits": [], "values": []}
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for seed in (7, 8):
        keys = jax.random.split(jax.random.key(seed), 5)
        state, ts = reset(keys[0])
        for action_key, step_key in (keys[1:3], keys[3:5]):
            action = policy.act(action_key, ts.obs, ts.mask)
            outputs["actions"] += jax.tree.leaves(action)
            outputs["logits"].append(policy.forward(ts.obs)[0].logits)
            outputs["values"].append(policy.value(ts.obs, state, seat=ts.player))
            state, ts = step(step_key, state, action)
    return {
        name: np.concatenate([np.ravel(x) for x in arrays]).tolist()
        for name, arrays in outputs.items()
    }
