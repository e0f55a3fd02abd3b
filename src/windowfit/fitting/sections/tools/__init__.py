"""The tools section."""
