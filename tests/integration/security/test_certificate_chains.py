"""A certificate's proof carries its whole chain in one header, which must fit in the ports' limits on headers."""

import ssl
import time
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from skidway.broker.testing import Cluster
from skidway.client import Admin, Security
from skidway.wire.proof import Signer
from tests.integration.console.test_http import get


def issue(name, issuer, key, *, is_ca=True):
    """All share one key, since making one of this size takes seconds. The unit is as long as real ones' extensions."""
    subject = x509.Name.from_rfc4514_string(f"CN={name},OU={'x' * 300}")
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(issuer.subject if issuer else subject, subject, key.public_key(), 1 + len(name))
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(hours=1))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )


def test_a_chain_of_three_or_four_large_certificates_logs_in(tmp_path):
    key = rsa.generate_private_key(65537, 4096)
    (tmp_path / "key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    authorities = [issue("root", None, key)]
    for name in ("first", "second", "the third"):
        authorities.append(issue(name, authorities[-1], key))
    cluster = Cluster(tmp_path, brokers=1, secure=True)
    ca_file = cluster.credentials_dir / "ca.crt"
    ca_file.write_bytes(ca_file.read_bytes() + authorities[0].public_bytes(Encoding.PEM))
    as_admin = Security(ca_file=ca_file, user="admin", secret_file=cluster.credentials_dir / "admin.secret")
    with cluster, Admin(cluster.address, security=as_admin) as admin:
        admin.create_user("alice", certificate=True)
        for length in (3, 4):
            chain = [issue("alice", authorities[length - 1], key, is_ca=False), *authorities[length - 1 : 0 : -1]]
            (tmp_path / "crt").write_bytes(b"".join(link.public_bytes(Encoding.PEM) for link in chain))
            security = Security(ca_file=ca_file, cert_file=tmp_path / "crt", key_file=tmp_path / "key")
            with Admin(cluster.address, security=security, timeout=10) as alice:
                for _ in range(20):  # Between its soft and its hard limit, gRPC refuses calls at random.
                    assert alice.list_topics() == []
            proof = Signer((tmp_path / "crt").read_bytes(), (tmp_path / "key").read_bytes()).sign(
                "127.0.0.1", time.time()
            )
            assert len(proof) > 8192
            tls = ssl.create_default_context(cafile=ca_file)
            assert get(cluster.nodes[1].console_url + "/api/ListTopics", tls, Authorization=f"Bearer {proof}")[0] == 200
