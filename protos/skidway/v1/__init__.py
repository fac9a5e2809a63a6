"""The public gRPC API, generated from the `.proto` files beside this one."""
