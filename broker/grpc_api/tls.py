"""The node's certificate in gRPC's terms."""

from __future__ import annotations

import grpc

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
