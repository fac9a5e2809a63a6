"""The Kafka protocol as a front end over the node's operations. It holds no log, replication or commit logic."""
