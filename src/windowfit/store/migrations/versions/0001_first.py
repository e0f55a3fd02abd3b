"""The first tables."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Text
from sqlalchemy.dialects.postgresql import JSONB

revision = "0001"
down_revision = None

_JSON_TYPE = JSON().with_variant(JSONB(), "postgresql")


def upgrade() -> None:
    op.create_table(
        "windowfit_calls",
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
        Column("cost_micros", BigInteger),
        Column("cost_rest", Integer),
        Column("currency", Text, nullable=False),
        Column("cut_count", Integer, nullable=False),
        Column("tags", _JSON_TYPE, nullable=False),
        Column("sections", _JSON_TYPE, nullable=False),
        Column("cut_tokens", _JSON_TYPE, nullable=False),
        Column("notes", _JSON_TYPE, nullable=False),
        Column("cuts", _JSON_TYPE, nullable=False),
        Index("windowfit_calls_time", "time"),
    )
    op.create_table(
        "windowfit_scores",
        Column("call_id", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("value", Double, nullable=False),
        Column("time", BigInteger, nullable=False),
        Index("windowfit_scores_time", "time"),
    )
    op.create_table(
        "windowfit_state",
        Column("tenant", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("time", BigInteger, nullable=False),
        Column("value", Text, nullable=False),
        Index("windowfit_state_time", "time"),
    )
    op.create_table(
        "windowfit_secrets",
        Column("name", Text, primary_key=True),
        Column("value", Text, nullable=False),
    )
    op.create_table(
        "windowfit_spans",
        Column("since", BigInteger, primary_key=True, autoincrement=False),
        Column("until", BigInteger, nullable=False),
        Column("calls", BigInteger, nullable=False),
        Column("dimensions", _JSON_TYPE, nullable=False),
    )
    op.create_table(
        "windowfit_rollups",
        Column("dimension", Text, primary_key=True),
        Column("since", BigInteger, primary_key=True),
        Column("value", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("sums", _JSON_TYPE, nullable=False),
        Column("histograms", LargeBinary, nullable=False),
    )
