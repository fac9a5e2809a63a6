"""The security settings, the files that they name, and the command that makes those."""

import shutil
import stat

import pytest
from structlog.testing import capture_logs

from skidway.broker.commands.settings import NAMES, from_environment, resolve
from skidway.broker.config import NodeError
from skidway.broker.security.keyring import Keyring
from skidway.broker.security.trial import make_credentials
from skidway.broker.testing._secure import secure_settings

TLS = {"tls-cert": "c", "tls-key": "k", "tls-ca": "a"}
AUTH = TLS | {"auth": "true", "cluster-secret-file": "s"}


@pytest.mark.parametrize("listener", [name for name in NAMES if name.endswith("listen")])
@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "broker.example"])
def test_listening_beyond_loopback_takes_tls_and_auth_or_else_insecure(listener, host):
    values = {listener: f"{host}:7777"}
    for partial in ({}, TLS, {"insecure": "false"}):
        with pytest.raises(NodeError, match=f"--{listener} is .*--insecure"):
            resolve(values | partial)
    assert resolve(values | AUTH).security.auth
    assert not resolve(values | from_environment({"SKIDWAY_INSECURE": "1"})).security.auth


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.8.8", "[::1]", "localhost"])
def test_loopback_needs_nothing(host):
    assert resolve({"listen": f"{host}:7777"}).security.tls is None


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"tls-cert": "c"}, "add --tls-key and --tls-ca"),
        ({"auth": "true", "insecure": "true"}, "--auth needs TLS"),
        ({"cluster-secret-file": "s"}, "needs TLS"),
        (TLS | {"auth": "true"}, "needs --cluster-secret-file"),
        (TLS | {"admin-secret-file": "s"}, "without --auth"),
    ],
)
def test_half_a_setting_is_refused(values, words):
    with pytest.raises(NodeError, match=words):
        resolve(values)


@pytest.fixture
def files(tmp_path):
    secure_settings(tmp_path / "other")
    secure_settings(tmp_path / "ours")
    make_credentials(tmp_path / "ours", [], ["alice"])
    return tmp_path / "ours"


def keyring(files, **more):
    return Keyring(resolve(secure_settings(files) | more).security)


def copy(*pairs):
    return lambda files: [shutil.copy(files / source, files / target) for source, target in pairs]


def cut(name, keep):
    return lambda files: (files / name).write_bytes(((files / name).read_bytes() * 2)[:keep])


DAMAGE = [
    (cut("node.crt", 0), "no whole certificate"),
    (cut("node.crt", 300), "no whole certificate"),
    (cut("ca.crt", -300), "cut short"),
    (cut("node.key", 100), "no whole private key"),
    (lambda files: (files / "node.key").unlink(), "cannot read --tls-key"),
    (copy(("../other/node.key", "node.key")), "not the key"),
    (copy(("../other/ca.crt", "ca.crt")), "would be refused"),
    (copy(("user-alice.crt", "node.crt"), ("user-alice.key", "node.key")), "would be refused"),
]


@pytest.mark.parametrize(("damage", "words"), DAMAGE)
def test_a_bad_file_stops_a_start_and_is_passed_over_while_running(files, damage, words):
    tls = keyring(files).tls
    before = tls.material
    damage(files)
    with capture_logs() as logged:
        assert [tls.files.refresh(), tls.files.refresh()] == [False, False]
    assert tls.material is before
    assert [(line["log_level"], words in line["reason"]) for line in logged] == [("error", True)]
    with pytest.raises(NodeError, match=words):
        keyring(files)

    copy(*[(f"../other/{name}", name) for name in ("node.crt", "node.key", "ca.crt")])(files)
    assert tls.files.refresh()
    assert tls.material.cert == (files / "node.crt").read_bytes() != before.cert


def test_the_certificate_must_bear_the_name_that_other_nodes_dial(files):
    assert keyring(files, voters="1@localhost:7400", **{"node-id": "1"}).tls.material.is_valid_for("127.0.0.1")
    with pytest.raises(NodeError, match=r"for broker\.example, the name that other nodes dial"):
        keyring(files, voters="1@broker.example:7400", **{"node-id": "1"})


@pytest.mark.parametrize("name", ["cluster", "admin"])
@pytest.mark.parametrize("contents", [b"", b"\n", b"sh0rt\n", b"x" * 40 + b"\nsh0rt"])
def test_a_weak_secret_file_is_refused_without_being_quoted(files, name, contents):
    (files / f"{name}.secret").write_bytes(contents)
    with pytest.raises(NodeError, match=f"--{name}-secret-file") as caught:
        keyring(files)
    assert "sh0rt" not in str(caught.value)


def test_certs_keeps_private_files_private_and_never_overwrites(files):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in files.iterdir() if path.suffix != ".crt"}
    assert modes == dict.fromkeys(["ca.key", "node.key", "user-alice.key", "cluster.secret", "admin.secret"], 0o600)
    before = {path: path.read_bytes() for path in files.iterdir()}
    for hosts, users in [(["a"], ["bob"]), ([], ["bob", "alice"])]:
        with pytest.raises(NodeError, match="nothing was written"):
            make_credentials(files, hosts, users)
    assert {path: path.read_bytes() for path in files.iterdir()} == before

    (files / "node.crt").unlink()
    (files / "node.key").unlink()
    assert [path.name for path in make_credentials(files, ["*.pods.example", "::1"])] == ["node.crt", "node.key"]
    material = keyring(files).tls.material
    assert [material.is_valid_for(host) for host in ("a.pods.example", "::1", "localhost", "")] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(("hosts", "users"), [(["a:7400"], []), (["0.0.0.0"], []), (["a.*"], []), ([], ["../x"])])
def test_certs_refuses_a_bad_name_before_it_writes(tmp_path, hosts, users):
    with pytest.raises(NodeError):
        make_credentials(tmp_path / "new", hosts, users)
    assert not (tmp_path / "new").exists()
