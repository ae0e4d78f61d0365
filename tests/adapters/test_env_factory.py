import copy

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rlx.adapters.env_factory import DeferredCall

values = st.recursive(
    st.sampled_from([0, 1, 1.0, True, "1", None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("key"), inner),
    max_leaves=3,
)


@given(values, values)
def test_deferred_call_equality_matches_argument_equality(first, second):
    call, same = DeferredCall(dict, {"x": first}), DeferredCall(dict, {"x": copy.deepcopy(first)})
    assert call == same and hash(call) == hash(same)
    assert (call == DeferredCall(dict, {"x": second})) == (repr(first) == repr(second))


def test_deferred_call_compares_all_elements_of_large_arrays():
    zeros, modified = np.zeros(5000), np.zeros(5000)
    modified[2500] = 1
    assert (
        DeferredCall(dict, {"x": zeros})
        == DeferredCall(dict, {"x": zeros.copy()})
        != DeferredCall(dict, {"x": modified})
    )
