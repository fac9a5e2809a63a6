"""The gRPC front end, and the network between nodes."""
