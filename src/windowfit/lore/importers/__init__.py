"""One importer for each lorebook file format."""
