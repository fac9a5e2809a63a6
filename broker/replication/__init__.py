"""The decisions of partition replication, free of clocks, sockets and files."""
