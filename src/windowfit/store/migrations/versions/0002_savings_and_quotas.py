"""Add the columns for savings, shadow mode and expansions, and the tables for quotas and notifications.

Existing rollups remain valid: each new sum is zero for existing calls, and a missing sum is read as zero. The columns
have defaults, so that processes of the previous release can keep writing during a rolling upgrade.
"""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, Text, false

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("windowfit_calls", Column("uncut_cost_micros", BigInteger))
    op.add_column("windowfit_calls", Column("uncut_cost_rest", Integer))
    op.add_column("windowfit_calls", Column("expected_cost_micros", BigInteger))
    op.add_column("windowfit_calls", Column("expected_cost_rest", Integer))
    op.add_column("windowfit_calls", Column("shadow", Boolean, nullable=False, server_default=false()))
    op.add_column("windowfit_calls", Column("expansions", Integer, nullable=False, server_default="0"))
    op.create_table(
        "windowfit_quota_counters",
        Column("period_end", BigInteger, primary_key=True),
        Column("quota", Text, primary_key=True),
        Column("scope_value", Text, primary_key=True),
        Column("total", BigInteger, nullable=False),
        Column("refusals", BigInteger, nullable=False),
    )
    op.create_table(
        "windowfit_reservations",
        Column("id", Text, primary_key=True),
        Column("quota", Text, primary_key=True),
        Column("period_end", BigInteger, nullable=False),
        Column("scope_value", Text, nullable=False),
        Column("amount", BigInteger, nullable=False),
        Column("expiry_time", BigInteger, nullable=False),
        Column("is_released_on_expiry", Boolean, nullable=False),
        Index("windowfit_reservations_counter", "period_end", "quota", "scope_value"),
    )
    op.create_table(
        "windowfit_notifications",
        Column("key", Text, primary_key=True),
        Column("text", Text, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("next_attempt_time", BigInteger),
        Column("expiry_time", BigInteger, nullable=False),
    )
