"""Gets a request to the node that can answer it, in one hop."""
