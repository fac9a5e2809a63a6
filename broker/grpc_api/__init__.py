"""The gRPC front end, for clients and for other nodes' calls. The calls that this node makes are in `peers`."""
