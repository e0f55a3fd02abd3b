"""Tests of quota counters, notifications and migration 0002 for every database. A subclass supplies `url`."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from windowfit import Quota, insight
from windowfit.calls.quota_store import QuotaCounter
from windowfit.store import Store, notifications
from windowfit.store.notifications import Notification


def build_counter(scope_value="", **settings):
    quota = Quota(**{"period": "month", "max_tokens": 1000, **settings})
    return QuotaCounter(quota, scope_value, quota.get_period(datetime.now(UTC)).end)


def read_state(store, counter):
    store.quota_counters.flush_changes()
    return store.quota_counters.read_states([counter])[counter]


class QuotaContract:
    @pytest.fixture
    def store(self, url):
        with Store(url) as store:
            yield store

    def test_concurrent_reservations_take_all_counters_or_none(self, store, url):
        total_counter = build_counter()
        tenant_counters = [build_counter(name, scope="tenant", max_tokens=600) for name in "ab"]
        with Store(url) as other_store, ThreadPoolExecutor(8) as pool:

            def reserve_tokens(index):
                counters = [total_counter, tenant_counters[index % 2]][:: 1 if index % 3 else -1]
                quota_counters = (store, other_store)[index // 2 % 2].quota_counters
                return not quota_counters.reserve_amounts(str(index), dict.fromkeys(counters, 25))

            assert sum(pool.map(reserve_tokens, range(100))) == 40
        tenant_counts = [read_state(store, counter).reserved_count for counter in tenant_counters]
        assert read_state(store, total_counter).reserved_count == sum(tenant_counts) == 1000
        assert max(tenant_counts) <= 600

    def test_concurrent_reservations_fill_one_counter_exactly(self, store):
        counter = build_counter()
        with ThreadPoolExecutor(8) as pool:
            refusals = pool.map(
                lambda index: store.quota_counters.reserve_amounts(str(index), {counter: 25}), range(70)
            )
            assert sum(not exceeded for exceeded in refusals) == 40
        assert read_state(store, counter) == (0, 1000)

    def test_repeated_settlement_has_no_effect(self, store):
        counter = build_counter()
        store.quota_counters.reserve_amounts("round", {counter: 900})
        for _ in range(2):
            store.quota_counters.settle_reservation("round", {counter: 70})
            assert read_state(store, counter) == (70, 0)

    def test_expired_reservation_is_charged_or_released_and_can_still_settle(self, store):
        charged, released = (
            build_counter(scope=f"tag:{policy}", reservation_seconds=1, on_expiry=policy)
            for policy in ("charge", "release")
        )
        counters = store.quota_counters
        assert not counters.reserve_amounts("abandoned", {charged: 900, released: 900})
        assert counters.reserve_amounts("early", {released: 500}) == {released: (0, 900)}
        time.sleep(1.05)
        assert counters.reserve_amounts("refused", {charged: 500}) == {charged: (900, 0)}
        assert not counters.reserve_amounts("accepted", {released: 500})
        counters.settle_reservation("accepted", {released: 1})
        counters.settle_reservation("abandoned", {charged: 30, released: 30})
        assert (read_state(store, charged), read_state(store, released)) == ((30, 0), (31, 0))

    def test_only_counters_of_old_periods_are_deleted(self, store):
        counter = build_counter()
        old_time = datetime.now(UTC) - timedelta(days=70)
        old_counter = counter._replace(period_end=counter.quota.get_period(old_time).end)
        store.quota_counters.add_usage({counter: 5, old_counter: 7})
        store.quota_counters.flush_changes()
        assert insight.get_quota_usage(store, [counter.quota], time=old_time)[0]["used"] == 7
        store.quota_counters.delete_old_rows()
        assert (read_state(store, counter), read_state(store, old_counter)) == ((5, 0), (0, 0))

    def test_each_notification_and_task_is_claimed_once(self, store):
        database = store.database
        messages = [Notification(str(index), "Text", datetime.now(UTC) + timedelta(days=1)) for index in range(20)]

        def claim_keys(_):
            keys = ["task"] if notifications.claim_task(database, "alerts", 60) else []
            notifications.enqueue_notifications(database, messages)
            while message := notifications.claim_notification(database):
                keys.append(message.key)
                notifications.finish_attempt(database, message.key, None)
            return keys

        with ThreadPoolExecutor(4) as pool:
            claimed_keys = [key for keys in pool.map(claim_keys, range(4)) for key in keys]
        assert sorted(claimed_keys) == sorted(["task", *(message.key for message in messages)])
