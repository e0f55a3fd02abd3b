"""One module for each kind of text. Each adds the pieces and units of a text to a `Structure`."""
