"""Upgrades the checkpoints of format 1."""

import numpy as np

from rlx.runs.storage.arrays import Arrays


def upgrade_arrays(arrays: Arrays) -> Arrays:
    """Return the `arrays` [trials, ...] of a format-1 checkpoint in the current format."""
    # Format 1 added this epsilon when it normalized. Now the stored variance includes it.
    variances = (x for x in arrays if x.startswith("obs_moments.") and x.endswith(".variance"))
    # It measured only the shaped return, which substitutes for the unshaped one.
    returns = "return_size.mean_square", "return_size.returns"
    return {
        **arrays,
        **{name: arrays[name] + np.float32(1e-8) for name in variances},
        **{name: np.stack([arrays[name]] * 2, axis=-1) for name in returns},
        **(_unpack_adam_state(arrays) if "adam.count" in arrays else {}),
        "prior_updates": np.zeros_like(arrays["update"]),
    }


def _unpack_adam_state(arrays: Arrays) -> Arrays:
    """Return optax's state. Format 1 concatenated the moments of small parameters in leaf order."""

    def split_path(name: str) -> list[str]:
        return [key.zfill(9) if key.isdecimal() else key for key in name.split(".")]

    param_names = sorted((name for name in arrays if name.startswith("params.")), key=split_path)
    unpacked = {"optimizer.0.count": arrays["adam.count"]}
    for moment in ("mu", "nu"):
        remainder = arrays[f"adam.{moment}.small"]
        for index, name in enumerate(param_names):
            if (flat := arrays.get(f"adam.{moment}.large{index}")) is None:
                flat, remainder = np.split(remainder, [arrays[name][0].size], axis=1)
            stored_name = name.replace("params", f"optimizer.0.{moment}", 1)
            unpacked[stored_name] = flat.reshape(arrays[name].shape)
    return unpacked
