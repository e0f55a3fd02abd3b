"""Search over dropped turns."""
