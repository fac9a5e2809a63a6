"""The keyring in gRPC's terms, for serving and for dialling other nodes."""

from __future__ import annotations

import grpc

from skidway.broker.security.keyring import Keyring
from skidway.broker.security.tls import Tls


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    """No client certificate is asked for: gRPC for Python can demand one, but cannot make it optional."""
    served = tls.material

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(served.key, served.cert)])

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """Called on a thread of gRPC's before each handshake."""
        nonlocal served
        if served is tls.material:
            return None
        served = tls.material
        return configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), renewed)  # type: ignore[arg-type]


def member_credentials(keyring: Keyring) -> grpc.ChannelCredentials | None:
    """A channel keeps these for life. gRPC adds the token to a call only once the other end has been verified."""
    if keyring.tls is None:
        return None
    verified = grpc.ssl_channel_credentials(keyring.tls.material.ca)
    if not keyring.member_tokens:
        return verified
    return grpc.composite_channel_credentials(verified, grpc.access_token_call_credentials(keyring.member_tokens[0]))
