"""The requests about a consumer group, through any broker."""
