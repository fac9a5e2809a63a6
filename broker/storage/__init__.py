"""Partition logs on disk. `LogStore` opens them and keeps them tidy; `Log` is one replica of one partition."""
