"""Terms, sentences and entities of a text."""
