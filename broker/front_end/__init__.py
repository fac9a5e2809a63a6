"""What more than one front end needs: the produce and fetch streams, decoding requests, and TLS handshakes."""
