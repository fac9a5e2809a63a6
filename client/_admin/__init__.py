"""The admin client.

The application's thread runs all of this folder: each method builds a request, the I/O thread makes the call
through `Cluster.call`, and `descriptions` turns the reply into the client's own values.
"""
