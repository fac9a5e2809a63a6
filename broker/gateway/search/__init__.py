"""Finding records by key, text and header, in steps of bounded cost between which the broker keeps nothing."""
