"""`Budget(expand=True)`: a tool through which the model can read what was cut. It needs no store, only the request."""
