"""What brokers and clients share: the record batch format, the key hash and the error table. Private."""
