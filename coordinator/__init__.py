"""The cluster's shared state: the metadata, Raft that stores it, the controller, and consumer groups. Private."""
