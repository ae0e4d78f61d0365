import pytest

from rlx.adapters.host import api, pool
from rlx.adapters.host.workers import batches


@pytest.fixture(autouse=True)
def empty_pool():
    """Close every environment instance and worker after a test, and reset the logged warnings."""
    api.warn_once.cache_clear()
    yield
    batches.close_all_instances()
    pool.close_all_instances()
