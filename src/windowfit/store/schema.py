"""The current tables. Each change needs a migration in `migrations/versions`; a test checks that they agree.

Times and durations are integer microseconds: see `store.timestamps`.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
)
from sqlalchemy.dialects.postgresql import JSONB

VERSION_TABLE = "windowfit_version"
metadata = MetaData()
_JSON_TYPE = JSON().with_variant(JSONB(), "postgresql")

calls = Table(
    "windowfit_calls",
    metadata,
    Column("id", Text, primary_key=True),
    Column("time", BigInteger, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("api", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("served_model", Text),
    Column("outcome", Text, nullable=False),
    Column("status", Integer),
    Column("stop", Text),
    Column("streamed", Boolean, nullable=False),
    Column("fitted", Boolean, nullable=False),
    Column("silently_cut", Boolean, nullable=False),
    Column("rounds", Integer, nullable=False),
    Column("retries", Integer, nullable=False),
    Column("overflows", Integer, nullable=False),
    Column("window", BigInteger),
    Column("input_budget", BigInteger),
    Column("output_reserve", BigInteger),
    Column("output_limit", BigInteger),
    Column("estimated_input", BigInteger),
    Column("estimated_output", BigInteger),
    Column("input_tokens", BigInteger),
    Column("cached_tokens", BigInteger),
    Column("cache_write_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("reasoning_tokens", BigInteger),
    Column("first_token", BigInteger),
    Column("latency", BigInteger),
    # SQLite has no decimal type, and one integer cannot span both a cached token's price and a year's cost in yen.
    # A cost is therefore `cost_micros` * 1e-6 + `cost_rest` * 1e-12. Sums of both columns are exact.
    Column("cost_micros", BigInteger),
    Column("cost_rest", Integer),
    Column("currency", Text, nullable=False),
    Column("cut_count", Integer, nullable=False),
    Column("tags", _JSON_TYPE, nullable=False),
    Column("sections", _JSON_TYPE, nullable=False),
    Column("cut_tokens", _JSON_TYPE, nullable=False),  # by section, so that sums need not read `cuts`
    Column("notes", _JSON_TYPE, nullable=False),
    Column("cuts", _JSON_TYPE, nullable=False),
    Column("uncut_cost_micros", BigInteger),
    Column("uncut_cost_rest", Integer),
    Column("expected_cost_micros", BigInteger),
    Column("expected_cost_rest", Integer),
    Column("shadow", Boolean, nullable=False, server_default=false()),
    Column("expansions", Integer, nullable=False, server_default="0"),
    Index("windowfit_calls_time", "time"),
)

# No foreign key: a score may arrive while its call is still in another process's queue.
scores = Table(
    "windowfit_scores",
    metadata,
    Column("call_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
    Column("time", BigInteger, nullable=False),
    Index("windowfit_scores_time", "time"),
)

state = Table(
    "windowfit_state",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("time", BigInteger, nullable=False),
    Column("value", Text, nullable=False),  # JSON as text: JSONB reorders keys and rejects lone surrogates
    Index("windowfit_state_time", "time"),
)

secrets = Table(
    "windowfit_secrets",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

# `spans` and `rollups` are derived from the calls. A migration that changes an aggregate must empty both.
spans = Table(
    "windowfit_spans",
    metadata,
    Column("since", BigInteger, primary_key=True, autoincrement=False),
    Column("until", BigInteger, nullable=False),
    Column("calls", BigInteger, nullable=False),
    Column("dimensions", _JSON_TYPE, nullable=False),  # the dimensions that have rollups
)

rollups = Table(
    "windowfit_rollups",
    metadata,
    Column("dimension", Text, primary_key=True),
    Column("since", BigInteger, primary_key=True),
    Column("value", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("sums", _JSON_TYPE, nullable=False),
    Column("histograms", LargeBinary, nullable=False),
)

# See `store.quota_counters`.
quota_counters = Table(
    "windowfit_quota_counters",
    metadata,
    Column("period_end", BigInteger, primary_key=True),
    Column("quota", Text, primary_key=True),
    Column("scope_value", Text, primary_key=True),
    Column("total", BigInteger, nullable=False),
    Column("refusals", BigInteger, nullable=False),
)

reservations = Table(
    "windowfit_reservations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("quota", Text, primary_key=True),
    Column("period_end", BigInteger, nullable=False),
    Column("scope_value", Text, nullable=False),
    Column("amount", BigInteger, nullable=False),
    Column("expiry_time", BigInteger, nullable=False),
    Column("is_released_on_expiry", Boolean, nullable=False),
    Index("windowfit_reservations_counter", "period_end", "quota", "scope_value"),
)

# See `store.notifications`.
notifications = Table(
    "windowfit_notifications",
    metadata,
    Column("key", Text, primary_key=True),
    Column("text", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("next_attempt_time", BigInteger),
    Column("expiry_time", BigInteger, nullable=False),
)
