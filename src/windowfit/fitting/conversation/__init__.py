"""The messages of a request, indexed as turns."""
