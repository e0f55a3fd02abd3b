"""`Budget(expand=True)` in a live call: windowfit answers the model's calls of the tool, and sends another round."""
