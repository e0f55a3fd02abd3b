"""Run by Alembic, inside the transaction and the lock that `Database` holds."""

from alembic import context

from windowfit.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
