"""Fast PPO in JAX for problems with rules: action masks and potential-based shaping."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that `rlx --help`
# does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
