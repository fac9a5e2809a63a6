"""Messages between nodes and on disk. Private."""
