"""`fit` as a plugin of other tools. Each module imports its tool, so this package imports none of them."""
