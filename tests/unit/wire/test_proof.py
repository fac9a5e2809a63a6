"""The proof by which a gRPC client logs in with a certificate."""

import base64
import shutil
import ssl
import subprocess
import time

import jwt
import pytest

from skidway.broker.security.trial import make_credentials
from skidway.wire.errors import Code, Fault
from skidway.wire.proof import Signer, verify


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("proof")
    make_credentials(directory / "other", [], ["alice"])
    make_credentials(directory, ["localhost"], ["alice", "bob"])
    make_credentials(directory, [], ["expired"], days=-0.01)
    return directory


def signed(files, stem, age=0):
    signer = Signer((files / f"{stem}.crt").read_bytes(), (files / f"{stem}.key").read_bytes())
    return signer.sign("localhost", time.time() - age)


def made_by_hand(files, key="user-alice.key", algorithm="ES256", **claims):
    link = base64.b64encode(ssl.PEM_cert_to_DER_cert((files / "user-alice.crt").read_text())).decode()
    claims = {"aud": "skidway://localhost", "exp": time.time() + 60} | claims
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, key and (files / key).read_bytes(), algorithm, {"x5c": [link]})


def check(files, token):
    return verify(token, (files / "ca.crt").read_bytes(), time.time())


def test_a_proof_names_the_user_and_the_host(files):
    assert check(files, signed(files, "user-alice"))[:2] == ("alice", "localhost")
    assert check(files, made_by_hand(files))[:2] == ("alice", "localhost")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda f: signed(f, "other/user-alice"), "brokers' CA"),
        (lambda f: signed(f, "node"), "brokers' CA"),
        (lambda f: signed(f, "ca"), "brokers' CA"),
        (lambda f: signed(f, "user-expired"), "brokers' CA"),
        (lambda f: signed(f, "user-alice", age=500), "clocks"),
        (lambda f: signed(f, "user-alice", age=-500), "clocks"),
        (lambda f: made_by_hand(f, key="user-bob.key"), "did not sign"),
        (lambda f: made_by_hand(f, key=None, algorithm="none"), "malformed"),
        (lambda f: made_by_hand(f, key="admin.secret", algorithm="HS256"), "malformed"),
        (lambda f: made_by_hand(f, exp=None), "malformed"),
        (lambda f: made_by_hand(f, exp=float("nan")), "clocks"),
        (lambda f: made_by_hand(f, aud="https://localhost"), "something else"),
        (lambda f: jwt.encode({}, None, "none", {"x5c": []}), "malformed"),
        (lambda f: jwt.encode({}, None, "none", {"x5c": 5}), "malformed"),
        (lambda f: "not.a.token", "malformed"),
    ],
)
def test_a_bad_proof_is_refused_with_the_cause(files, make, words):
    with pytest.raises(Fault, match=words) as caught:
        check(files, make(files))
    assert caught.value.code is Code.UNAUTHENTICATED


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_an_rsa_certificate_from_an_intermediate_of_a_plain_openssl_ca_logs_in(tmp_path):
    def issue(name, *more):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/O=Example/CN={name}"]
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *files, *more]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    issue("ca")
    issue("middle", "-CA", "ca.crt", "-CAkey", "ca.key")
    issue("carol", "-CA", "middle.crt", "-CAkey", "middle.key", "-addext", "basicConstraints=CA:FALSE")
    with (tmp_path / "carol.crt").open("a") as chain:
        chain.write((tmp_path / "middle.crt").read_text())
    assert check(tmp_path, signed(tmp_path, "carol")).name == "carol"
