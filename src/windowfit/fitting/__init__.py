"""Fits a parsed request into a budget. `pipeline.py` is the entry point; docs/architecture.md lists the stages."""
