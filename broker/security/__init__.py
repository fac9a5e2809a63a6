"""TLS, authentication and permissions, for every front end."""
