"""The direct port: `ProduceStream`, `FetchStream` and `Replicate` in plain frames, without gRPC."""
