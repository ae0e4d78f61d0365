"""Reseeding random generators, which all workers would otherwise load in the same state."""

import copy
import gc
import random
from collections.abc import Callable, Iterable

import numpy as np

from rlx.adapters.host import factories, thread

Generator = np.random.BitGenerator | random.Random


def _find_generators() -> dict[int, Generator]:
    """Return by id the generators that the garbage collector tracks and has not frozen.

    Those inside a `Prototype` are excluded, because each environment instance has a separate copy.
    """
    # `isinstance` would read `__class__`, which runs code in proxy objects.
    objects = [x for x in gc.get_objects() if issubclass(type(x), Generator | factories.Prototype)]
    memo: dict[int, object] = {}
    copy.deepcopy([x for x in objects if isinstance(x, factories.Prototype)], memo)
    return {id(x): x for x in objects if id(x) not in memo}


def track_new_generators(
    function: Callable[..., thread.Result], *args: object
) -> tuple[thread.Result, list[Generator]]:
    """Return `function(*args)`, and the generators that the call created."""
    existing = _find_generators()
    result = function(*args)
    return result, [x for key, x in _find_generators().items() if key not in existing]


def seed_global_generators(seed: int | None) -> None:
    """Seed the functions of `numpy.random` and `random`. None seeds from the operating system."""
    np.random.seed(seed)
    random.seed(seed)


def reseed_generators(generators: Iterable[Generator], seed: int | None) -> None:
    """Reseed each of `generators` in place from `seed` and that generator's next output.

    A generator that the user has seeded therefore stays reproducible.
    """
    entropy = np.random.SeedSequence(seed).entropy
    for generator in generators:
        if isinstance(generator, random.Random):
            generator.seed(f"{entropy} {generator.getrandbits(64)}")
        else:
            reseeded = type(generator)([entropy, generator.random_raw()])  # type: ignore[arg-type]
            generator.__setstate__(reseeded.__getstate__())  # type: ignore[attr-defined]


def call_and_reseed(function: Callable[[], None], seed: int | None) -> None:
    """Call `function`, then reseed its new generators, and the global ones that it may seed."""
    reseed_generators(track_new_generators(function)[1], seed)
    entropy = [np.random.randint(2**31), random.getrandbits(32)]
    sequence = np.random.SeedSequence(seed, spawn_key=entropy)
    seed_global_generators(int(sequence.generate_state(1)[0]))
