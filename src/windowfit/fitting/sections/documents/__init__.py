"""The documents section."""
