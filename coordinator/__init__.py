"""What replaces ZooKeeper: replicated metadata, the controller and consumer groups. Private."""
