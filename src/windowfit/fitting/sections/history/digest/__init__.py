"""The digest: a record of the dropped messages from which the job can be carried on. `build.py` is the entry point."""
