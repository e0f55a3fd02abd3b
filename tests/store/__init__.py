import pytest

pytest.register_assert_rewrite("store.contract", "store.quota_contract", "store.upgrade_contract")
