"""The replicated metadata as immutable values, and the rules for names and settings."""
