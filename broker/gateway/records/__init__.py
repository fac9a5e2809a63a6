"""The unary `Produce` and `Fetch`, which carry plain records for clients that have only generated stubs."""
