"""What more than one front end needs."""
