"""How a gRPC client shows that it holds a certificate's key: a JSON Web Token, signed with that key.

gRPC for Python cannot ask for a client certificate without demanding one, so the proof travels as call metadata. It
lasts minutes, and names the host that the client dialled and verified, so no server can use it at another host.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509 import verification
from cryptography.x509.oid import NameOID

from skidway.wire.errors import Code, Fault

LIFETIME_SECONDS = 300
CLOCK_SKEW_SECONDS = 120

_AUDIENCE = "skidway://"
_MAX_CHAIN = 4
_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384"}


class Signer:
    def __init__(self, certificate_pem: bytes, key_pem: bytes) -> None:
        """Raises `ValueError`, with words for a user."""
        try:
            chain = x509.load_pem_x509_certificates(certificate_pem)
        except ValueError:
            raise ValueError("the certificate file holds no whole certificate in PEM form") from None
        try:
            key: Any = load_pem_private_key(key_pem, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise ValueError("the key file holds no private key in PEM form without a passphrase") from None
        self._algorithm = _algorithm(key.public_key())
        if key.public_key() != chain[0].public_key():
            raise ValueError("the key is not the key of the certificate")
        self._key = key
        self._chain = [base64.b64encode(link.public_bytes(Encoding.DER)).decode() for link in chain[:_MAX_CHAIN]]

    def sign(self, host: str, now: float) -> str:
        claims = {"aud": _AUDIENCE + host, "exp": int(now) + LIFETIME_SECONDS}
        return jwt.encode(claims, self._key, self._algorithm, {"x5c": self._chain})


class Proven(NamedTuple):
    name: str
    host: str
    """The caller must check that this is one of its own."""
    expires_at: float


def verify(token: str, ca_pem: bytes, now: float) -> Proven:
    try:
        links = jwt.get_unverified_header(token)["x5c"][:_MAX_CHAIN]
        leaf, *intermediates = (x509.load_der_x509_certificate(base64.b64decode(link)) for link in links)
        _check_chain(leaf, intermediates, ca_pem)
        key: Any = leaf.public_key()
        # The key decides the algorithm, not the token.
        claims = jwt.decode(token, key, [_algorithm(key)], options={"verify_aud": False, "verify_exp": False})
        audience, expires_at = claims["aud"], float(claims["exp"])
        names = leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    except verification.VerificationError:
        raise _refusal("is not a current client certificate from the brokers' CA: get a new one") from None
    except jwt.InvalidSignatureError:
        raise _refusal("came with a proof that its key did not sign: sign with the certificate's key") from None
    except (
        jwt.PyJWTError,
        x509.InvalidVersion,
        UnsupportedAlgorithm,
        ArithmeticError,
        LookupError,
        TypeError,
        ValueError,
    ):
        raise _refusal("came with a malformed proof: send a JSON Web Token with x5c, aud and exp") from None
    if not now - CLOCK_SKEW_SECONDS < expires_at <= now + LIFETIME_SECONDS + CLOCK_SKEW_SECONDS:
        raise _refusal(f"came with a proof that has expired or lasts over {LIFETIME_SECONDS} s: check the clocks")
    if not isinstance(audience, str) or not audience.startswith(_AUDIENCE):
        raise _refusal(f"came with a proof meant for something else: set aud to {_AUDIENCE}HOST")
    if len(names) != 1 or not isinstance(names[0].value, str):
        raise _refusal("does not have exactly one common name, which names the user: get a new one")
    until = min(expires_at + CLOCK_SKEW_SECONDS, leaf.not_valid_after_utc.timestamp())
    return Proven(names[0].value, audience.removeprefix(_AUDIENCE), until)


def _check_chain(leaf: x509.Certificate, intermediates: Sequence[x509.Certificate], ca_pem: bytes) -> None:
    """As a TLS handshake would: the web's rules, less the extensions that private CAs often leave out."""
    either = verification.Criticality.AGNOSTIC
    for_leaf = (
        verification.ExtensionPolicy.webpki_defaults_ee()
        .may_be_present(x509.SubjectAlternativeName, either, None)
        .may_be_present(x509.AuthorityKeyIdentifier, either, None)
    )
    for_ca = verification.ExtensionPolicy.webpki_defaults_ca().may_be_present(
        x509.KeyUsage, either, _signs_certificates
    )
    policy = verification.PolicyBuilder().store(verification.Store(x509.load_pem_x509_certificates(ca_pem)))
    verifier = policy.extension_policies(ca_policy=for_ca, ee_policy=for_leaf).build_client_verifier()
    verifier.verify(leaf, list(intermediates))


def _signs_certificates(_policy: object, _certificate: object, usage: x509.KeyUsage | None) -> None:
    if usage is not None and not usage.key_cert_sign:
        raise ValueError("this key may not sign certificates")


def _algorithm(key: object) -> str:
    if isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048:
        return "RS256"
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES:
        return _CURVES[key.curve.name]
    raise ValueError("the key is neither RSA of 2048 bits or more, nor ECDSA on P-256 or P-384")


def _refusal(why: str) -> Fault:
    return Fault(Code.UNAUTHENTICATED, f"the client's certificate {why}")
