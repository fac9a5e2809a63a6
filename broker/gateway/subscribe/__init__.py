"""`Subscribe`: the broker joins a group for a thin client, sends it records, and commits what it acknowledges."""
