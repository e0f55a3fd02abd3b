"""Truncation, chunking and markup of text."""
