"""The history section: the cut, shortened tool results and the digest."""
