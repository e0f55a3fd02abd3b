import pytest

from windowfit.store import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "calls.db") as store:
        yield store
