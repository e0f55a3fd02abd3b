"""Translates citations between the caller's request and the fitted one, whose sources were removed or shortened."""
