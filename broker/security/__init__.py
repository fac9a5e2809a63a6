"""TLS, logins and the decision on permissions. The operations are what asks for those decisions."""
