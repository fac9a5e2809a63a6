"""Real connections to other nodes: the `Network` of a node's `Environment`. Nothing here decides anything."""
