"""The built-in subclasses of `rlx.Extension`."""

from rlx.extensions.group_baseline import GroupBaseline
from rlx.extensions.reference_kl import ReferenceKL

__all__ = ["GroupBaseline", "ReferenceKL"]
