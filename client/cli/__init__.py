"""The client commands of `skidway`. They reach a cluster through the public client alone."""
