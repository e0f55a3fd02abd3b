import pytest
from upstream import Upstream


@pytest.fixture
def server():
    with Upstream() as server:
        yield server
