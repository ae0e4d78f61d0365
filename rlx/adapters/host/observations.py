"""Reading a Gymnasium observation into arrays of fixed shapes and dtypes."""

from collections.abc import Callable, Mapping, Sequence

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from rlx.adapters.host import actions, api, game
from rlx.types import Observation, PyTree

KeyPath = tuple[str | int, ...]


def format_path(root: str, path: KeyPath) -> str:
    """Return the expression that indexes `root` with `path`, such as `obs["agent"][0]`."""
    return root + "".join(f"[{key!r}]".replace("'", '"') for key in path)


class Leaf:
    """One array of an observation: the entry at `path` in the value that is named `root`."""

    def __init__(self, root: str, path: KeyPath, space: gymnasium.Space) -> None:
        self.path, self.space, self.shape = path, space, space.shape
        self.name, self._label = ".".join(map(str, path)), format_path(root, path)
        self.categories = actions.get_categories(space)
        self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(space.dtype))
        self._bounds: PyTree = None  # a value outside them could not be represented
        if self.categories:
            low = np.reshape(self.categories.start, self.shape)
            bounds = low, low + np.reshape(self.categories.sizes, self.shape) - 1
            self._bounds = bounds if self.shape else tuple(map(int, bounds))
        elif self.dtype.kind in "iu" and self.dtype != space.dtype:
            limits = np.iinfo(self.dtype)
            if (space.low < limits.min).any() or (space.high > limits.max).any():
                self.dtype = np.dtype(np.float32)
            else:
                self._bounds = limits.min, limits.max

    def extract_array(self, value: Observation) -> np.ndarray:
        """Return this leaf of `value`. Raise ValueError if it does not match the space."""
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            raise ValueError(f"{self._label} is missing: expected shape {self.shape}") from None
        if (array := np.asarray(value)).dtype.kind in "OUS":
            try:
                array = array.astype(float)
            except (TypeError, ValueError):
                raise ValueError(f"{self._label} must be numeric, not {value!r}") from None
        if array.shape != self.shape:
            if array.squeeze().shape != tuple(size for size in self.shape if size != 1):
                raise ValueError(f"{self._label} must have shape {self.shape}, not {array.shape}")
            array = array.reshape(self.shape)
        if self._bounds:
            low, high = self._bounds
            if not (
                ((low <= array) & (array <= high)).all()
                if self.shape
                else low <= array.item() <= high
            ):
                raise ValueError(f"{self._label} must be in {self.space}, not {array.tolist()}")
        return array

    def encode_array(self, array: jax.Array) -> jax.Array:
        """Return `array` as in `ts.obs`: categories are one-hot, and binary values are boolean."""
        if self.categories:
            return self.categories.one_hot(array)
        is_binary = isinstance(self.space, spaces.MultiBinary) or self.path == ("action_mask",)
        return array > 0 if is_binary else array


def encode_leaves(leaves: Sequence[Leaf], arrays: Sequence[jax.Array]) -> Observation:
    """Return one encoded array, or a flat dict of them by dotted path if `leaves` are nested."""
    encoded = {leaf.name: leaf.encode_array(x) for leaf, x in zip(leaves, arrays, strict=False)}
    return encoded.get("", encoded)


def map_space(
    function: Callable[[KeyPath, gymnasium.Space], object],
    space: gymnasium.Space,
    path: KeyPath = (),
) -> PyTree:
    """Return `function(path, part)` for each non-composite part of `space`, nested like `space`."""
    if isinstance(space, spaces.Dict):
        return {key: map_space(function, part, (*path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_space(function, part, (*path, i)) for i, part in enumerate(space))
    return function(path, space)


def flatten_space(space: gymnasium.Space) -> dict[KeyPath, gymnasium.Space]:
    """Return the non-composite parts of `space` by path, in Gymnasium's order."""
    parts: dict[KeyPath, gymnasium.Space] = {}
    map_space(parts.__setitem__, space)
    return parts


def infer_space(value: Observation) -> gymnasium.Space:
    """Return a space with the structure and shapes of `value`. Its bounds have no meaning."""
    if isinstance(value, Mapping):
        return spaces.Dict({key: infer_space(part) for key, part in value.items()})
    # An integer at reset may be a float in later steps, so only flags and images keep their dtype.
    dtype = np.asarray(value).dtype
    return spaces.Box(0, 1, np.shape(value), dtype if dtype in (bool, np.uint8) else np.float32)


def validate_observation_space(env: gymnasium.Env) -> None:
    """Raise ValueError if a part of `env.observation_space` is not a fixed-shape numeric array."""
    space = env.observation_space
    unsupported = {
        path: f"{format_path('obs', path)} is a {type(part).__name__}"
        for path, part in flatten_space(space).items()
        if not isinstance(part, spaces.Space)
        or part.shape is None
        or np.dtype(part.dtype).kind not in "biuf"
    }
    if not unsupported:
        return
    hint = "encode it as a Box or as categories"
    if () not in unsupported:
        hint += ", or drop it from observation_space"
        kept = [key for key in actions.get_keys(space) if (key,) not in unsupported]
        if kept and max(map(len, unsupported)) == 1 and not isinstance(env, game.Game):
            hint += (
                f" with a function that returns gymnasium.wrappers.FilterObservation(env, {kept})"
            )
    raise ValueError(
        f"observation_space must consist of numeric arrays of a fixed shape, but in "
        f"{api.get_env_name(env)}, {' and '.join(unsupported.values())}: {hint}"
    )
