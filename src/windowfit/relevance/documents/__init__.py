"""Scoring and deduplication of documents."""
