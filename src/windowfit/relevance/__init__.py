"""Relevance of texts to a question. Import the submodules directly: some of them load large dependencies."""
