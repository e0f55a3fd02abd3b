"""Documents that an application has already put in its prompt. See docs/documents.md."""
