"""A gRPC channel to another node, with this node's credentials as a member of the cluster."""

from __future__ import annotations

import grpc

from skidway.broker.security.keyring import Keyring

MAX_MESSAGE_BYTES = 64 * 1024 * 1024

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.service_config_disable_resolution", 1),
    # Without pings, a connection that a partition has cut would sit in TCP's back-off long after the partition heals.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
)


def open_channel(address: str, keyring: Keyring) -> grpc.aio.Channel:
    """The channel keeps today's credentials for life. gRPC sends the token only once it has verified the other end."""
    if keyring.tls is None:
        return grpc.aio.insecure_channel(f"dns:///{address}", options=_OPTIONS)
    credentials = grpc.ssl_channel_credentials(keyring.tls.material.ca)
    if keyring.member_tokens:
        token = grpc.access_token_call_credentials(keyring.member_tokens[0])
        credentials = grpc.composite_channel_credentials(credentials, token)
    return grpc.aio.secure_channel(f"dns:///{address}", credentials, options=_OPTIONS)
