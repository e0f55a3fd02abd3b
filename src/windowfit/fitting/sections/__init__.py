"""One policy for each section of a request."""
