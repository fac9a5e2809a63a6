"""One node: the operations that every front end calls, on one event loop."""
