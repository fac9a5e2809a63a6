"""Generated from the `.proto` files beside this one. Private."""
