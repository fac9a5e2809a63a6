"""`skidway backup` and `skidway restore` between real clusters, with a folder. tests/interop has S3."""

import shutil
import signal
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from skidway.broker.testing import Cluster
from skidway.broker.testing._ports import reserve_port
from skidway.client import Admin, Consumer, Producer, Queue, Security
from skidway.client._backup import backup, objects
from skidway.client._backup.archive import Archive
from skidway.client._backup.check import check
from skidway.client._backup.places import Folder, PlaceError
from skidway.client._backup.restore import Restore, Wishes
from skidway.client._connection import io_thread
from skidway.client._mirror.mirror import Plan
from skidway.client._mirror.skidway_source import SkidwaySource
from skidway.client._mirror.writer import MirrorWriter
from tests.integration.console.test_http import get
from tests.integration.mirror.support import bounds, commits, read
from tests.integration.mirror.test_mirror import write
from tests.waiting import wait_for


@pytest.fixture
def place(tmp_path):
    return tmp_path / "a backup"


@pytest.fixture
def back_up(skidway, source, place, name):
    def run(*words, code=0):
        return skidway("backup", place, "--topic", f"{name}*", "--bootstrap", source.address, *words, code=code)[1]

    return run


def take_all(queue, count):
    tasks = []
    wait_for(lambda: tasks.extend(queue.take(100, 0.1)) or len(tasks) >= count, f"{count} tasks")
    return tasks


def test_records_settings_commits_and_queues_come_back(source, target, there, here, skidway, back_up, place, name):
    there.create_topic(name, 2, config={"max.message.bytes": 5000, "retention.bytes": 100, "retention.ms": 9_000_000})
    write(source, name, 10, partition=0)
    assert "10 new records" in back_up()
    there.truncate_topic(name, 4, partitions=[0])
    with Producer(source.address, transactional_id=name, compression="zstd") as producer:
        for fate in (b"kept", b"aborted", b"also kept"):
            with suppress(KeyError), producer.transaction():
                producer.send(name, fate, key=b"k", headers=[("h", None)], partition=1, timestamp_ms=1234).result()
                if fate == b"aborted":
                    raise KeyError
    there.seek_group(name, name, 5)
    there.create_queue(name, [name], attempts=7)
    with Queue(source.address, name) as queue:
        for task in take_all(queue, 8):
            if task.value not in (b"7", b"kept"):
                task.ack()
    assert "2 new records" in back_up()
    before = sorted(place.rglob("*"))
    assert "0 new records" in back_up() and sorted(place.rglob("*")) == before

    report = skidway.json("restore", place)
    assert (report["topics"], report["groups"], report["queues"]) == ([name, f"{name}.dead"], [name], [name])
    assert bounds(here, name) == bounds(there, name) == [(4, 10), (0, 6)]
    assert read(target, name, 8) == read(source, name, 8)
    assert commits(here, name) == {(name, 0): 5, (name, 1): 5}
    config = here.describe_topic(name).config
    assert (config["max.message.bytes"], config["retention.ms"]) == ("5000", "9000000")
    assert int(config["retention.bytes"]) >= max(p.size_bytes for p in there.describe_topic(name).partitions[:1]) > 100
    with Queue(target.address, name) as queue:
        assert sorted(task.value for task in take_all(queue, 2)) == [b"7", b"kept"]
    write(target, name, 1, partition=1)
    assert "never overwrites" in skidway("restore", place, code=1)[1]

    everything = ("--topic", name, "--rename", f"{name}={name}-all", "--all-records")
    assert f"Queue {name} is left out" in skidway("restore", place, *everything)[1]
    assert bounds(here, f"{name}-all") == [(0, 10), (0, 6)]


@pytest.mark.slow
def test_a_time_brings_back_a_topic_as_it_was_before_it_was_made_again(
    source, target, there, here, skidway, back_up, place, name
):
    there.create_topic(name, 1)
    write(source, name, 2)
    there.seek_group(name, name, 1)
    back_up()
    moment = time.time_ns() // 1_000_000
    with Producer(source.address) as producer:
        producer.send_many(name, ["in time", "late", "behind"], timestamps_ms=[moment, moment + 1, moment]).result()
    there.seek_group(name, name, 5)
    back_up()
    there.delete_topic(name)
    there.create_topic(name, 1)
    write(source, name, 1)
    assert "made again" in back_up()
    skidway("restore", place, "--until", f"@{moment}")
    assert [value for _, _, _, value, *_ in read(target, name, 3)] == [b"0", b"1", b"in time"]
    assert (bounds(here, name), commits(here, name)) == ([(0, 3)], {(name, 0): 1})
    skidway("restore", place, "--rename", f"{name}={name}-new")
    assert bounds(here, f"{name}-new") == [(0, 1)]


class Failing(Folder):
    """It stops working after so many calls."""

    def __init__(self, path, *, puts=10**9, gets=10**9):
        super().__init__(str(path))
        self._left = {"put": iter(range(puts)), "get": iter(range(gets))}

    def _spend(self, kind):
        if next(self._left[kind], None) is None:
            raise PlaceError("unplugged")

    def put(self, *arguments, **options):
        self._spend("put")
        return super().put(*arguments, **options)

    def get(self, name, *span):
        if name.startswith("data/"):
            self._spend("get")
        return super().get(name, *span)


def run_backup(source, folder, name):
    async def run():
        reader = SkidwaySource([source.address], None, 30)
        try:
            return await backup.Backup(reader, Archive(folder), Plan(topics=[name]), print, users=False).run()
        finally:
            await reader.close()

    return io_thread.run_blocking(run())


def test_wherever_either_is_interrupted_the_last_backup_is_whole_and_the_next_try_finishes(
    source, target, there, here, place, name, monkeypatch
):
    monkeypatch.setattr(objects, "OBJECT_BYTES", 1)
    monkeypatch.setattr(backup, "MANIFEST_BYTES", 2_000_000)
    there.create_topic(name, 1)
    write(source, name, 3)
    run_backup(source, Folder(str(place)), name)
    with Producer(source.address) as producer:
        producer.send_many(name, [bytes([n]) * 600_000 for n in range(8)]).result()
    first, failures = check(Archive(Folder(str(place))), lambda *_: None).taken_ms, 0
    while True:
        try:
            copied = run_backup(source, Failing(place, puts=failures), name).records
            break
        except PlaceError:
            failures += 1
            found = check(Archive(Folder(str(place))), lambda *_: None)
            assert not found.damage and (found.taken_ms == first or found.records == 11)
    assert failures > 5 and copied < 8

    with pytest.raises(PlaceError):
        restore_in_process(target, Failing(place, gets=6), name)
    assert not here.describe_topic(name).mirror.promoted
    assert restore_in_process(target, Folder(str(place)), name)[0].topics == [name]
    assert read(target, name, 11) == read(source, name, 11)


def restore_in_process(target, folder, name, until_ms=None):
    writer, notes = MirrorWriter([target.address.split(",")[0]], None, 30), []
    running = Restore(Archive(folder), writer, Plan(topics=[name]), Wishes({}, until_ms, False, False), notes.append)
    return io_thread.run_blocking(running.run()), " ".join(notes)


def test_a_time_gets_every_record_before_it_although_the_runs_copy_different_topics(
    source, target, there, here, place, name
):
    folder, names = Folder(str(place)), [f"{name}-a", f"{name}-b"]
    for each in names:
        there.create_topic(each, 1)
        write(source, each, 5)
        run_backup(source, folder, each)
    write(source, names[1], 10)
    there.truncate_topic(names[1], 8)
    moment = time.time_ns() // 1_000_000
    write(source, names[0], 1)
    for each in names:
        run_backup(source, folder, each)
    _, said = restore_in_process(target, folder, names[1], moment)
    assert [offset for _, offset, *_ in read(target, names[1], 12)] == [*range(5), *range(8, 15)]
    assert "from offset 5 to 7" in said


def test_a_topic_that_was_deleted_when_half_copied_does_not_pass_for_whole(
    source, target, there, place, name, monkeypatch
):
    monkeypatch.setattr(backup, "MANIFEST_BYTES", 1)
    for each in (name, f"{name}-other"):
        there.create_topic(each, 1)
    with Producer(source.address) as producer:
        producer.send_many(name, [bytes(600_000)] * 4).result()
    with pytest.raises(PlaceError):
        run_backup(source, Failing(place, puts=5), name)
    there.delete_topic(name)
    run_backup(source, folder := Folder(str(place)), f"{name}-other")
    assert check(Archive(folder), lambda *_: None).incomplete == [name]
    outcome, said = restore_in_process(target, folder, name)
    assert outcome.left_out == [f"the end of partition 0 of {name}"] and "was last backed up at" in said


@pytest.mark.slow
def test_each_damaged_or_missing_object_is_named(source, there, here, skidway, back_up, place, name, tmp_path):
    there.create_topic(name, 1)
    for _ in range(2):
        write(source, name, 50)
        back_up()
    names = sorted(str(path.relative_to(place)) for path in place.rglob("*") if path.is_file())
    assert len(names) == 7
    harms = {
        "is missing": Path.unlink,
        "is damaged": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xaa"),
        "is cut short|is damaged": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    }
    for problem, harm in harms.items():
        for each in names:
            copy = shutil.copytree(place, tmp_path / "copy", dirs_exist_ok=True)
            harm(copy / each)
            (damage,) = check(Archive(Folder(str(copy))), lambda *_: None).damage
            assert damage.name == each and damage.problem.startswith(tuple(problem.split("|")))
    lost = (place / names[1]).rename(tmp_path / "lost")
    assert f"{names[1]} is missing" in skidway("backup", place, "--check", code=1)[1]
    assert f"{names[1]} is missing" in skidway("restore", place, code=1)[1]
    assert not here.describe_topic(name).mirror.promoted
    lost.rename(place / names[1])
    assert "no --until" in skidway("restore", place, "--until", "now", code=1)[1]
    skidway("restore", place)
    assert bounds(here, name) == [(0, 100)]


@pytest.mark.slow
def test_following_outlasts_the_cluster_and_stops_on_a_signal(source, there, skidway, place, name):
    def stored():
        with suppress(Exception):
            return check(Archive(Folder(str(place))), lambda *_: None).records

    def failures():
        return "skidway_backup_failures_total 0" not in str(get(f"http://{listen}/metrics"))

    there.create_topic(name, 1)
    with reserve_port() as reserved:
        listen = f"127.0.0.1:{reserved.getsockname()[1]}"
        words = ("--follow", "--interval", "100ms", "--timeout", "2s", "--metrics-listen", listen)
        running = skidway.start("backup", place, "--topic", name, "--bootstrap", source.address, *words)
        write(source, name, 5)
        wait_for(lambda: stored() == 5, "the first records")
    source.kill()
    wait_for(failures, "a run to fail")
    source.start()
    write(source, name, 5)
    wait_for(lambda: stored() == 10, "the later records")
    running.send_signal(signal.SIGTERM)
    assert "This run failed" in skidway.finish(running)[1]


@pytest.mark.slow
def test_what_a_run_cannot_copy_is_named(source, there, skidway, back_up, place, name, tmp_path):
    there.create_topic(name, 1)
    back_up()
    write(source, name, 10)
    there.truncate_topic(name, 7)
    with Producer(source.address, transactional_id=name) as producer, producer.transaction():
        producer.send(name, b"open").result()
        said = back_up("--timeout", "2s")
    assert "Offsets 0 to 6" in said and "An open transaction holds back" in said and "3 new records" in said
    assert "1 new record " in back_up()
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").touch()
    for cause, words in {
        "backup of another cluster": ("backup", place),
        "holds other files": ("backup", tmp_path / "other"),
        "no complete backup": ("restore", tmp_path / "absent"),
        "matches 'absent'": ("restore", place, "--topic", "absent"),
        "without --users": ("restore", place, "--users"),
        "not among the topics": ("restore", place, "--rename", "a=b"),
    }.items():
        assert cause in skidway(*words, code=1)[1]


@pytest.mark.slow
def test_users_log_in_to_the_new_cluster_as_before_and_need_no_more_than_is_documented(skidway, place, tmp_path):
    def login(cluster, user, secret):
        files = {"ca_file": cluster.credentials_dir / "ca.crt", "user": user, "secret_file": secret}
        words = [word for key, value in files.items() for word in (f"--{key.replace('_', '-')}", value)]
        return Security(**files), ("--bootstrap", cluster.address, *words)

    (secret := tmp_path / "secret").write_text("the secret of ann\n")
    with Cluster(tmp_path / "old", brokers=1, secure=True) as old:
        security, as_admin = login(old, "admin", old.credentials_dir / "admin.secret")
        with Admin(old.address, security=security) as admin, Producer(old.address, security=security) as producer:
            producer.send("t", b"v").result()
            admin.create_user("ann", secret="the secret of ann")
            admin.grant("ann", "read", topic="t")
            admin.grant("ann", "mirror", topic="t")
            users = admin.list_users()
        assert "lacks admin" in skidway("backup", place, "--users", *login(old, "ann", secret)[1], code=1)[1]
        assert "1 new record" in skidway("backup", place, *login(old, "ann", secret)[1])[1]
        skidway("backup", place, "--users", *as_admin)
    with Cluster(tmp_path / "new", brokers=1, secure=True) as new:
        security, as_admin = login(new, "admin", new.credentials_dir / "admin.secret")
        assert skidway.json("restore", place, "--users", "--exclude", "*", *as_admin)["users"] == ["ann"]
        with Admin(new.address, security=security) as admin:
            assert admin.list_users() == users
        security, as_ann = login(new, "ann", secret)
        skidway("restore", place, *as_ann)
        with Consumer(new.address, "t", start="earliest", to_end=True, security=security) as consumer:
            assert [record.value for record in consumer] == [b"v"]


def test_a_backup_in_format_1_is_restored(target, here, skidway, tmp_path):
    """Never change the file. It has two runs, a transaction, a commit, a queue and a user."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    report = skidway.json("restore", tmp_path, "--users")
    assert [report[kind] for kind in ("topics", "groups", "queues", "users")] == [
        ["kept", "kept.dead"],
        ["readers"],
        ["kept"],
        ["ann"],
    ]
    assert read(target, "kept", 3) == [
        (0, 1, None, b"b", [], 1001),
        (0, 2, None, b"c", [], 1002),
        (1, 0, b"k", None, [("h", b"v")], 2000),
    ]
    assert (bounds(here, "kept"), commits(here, "readers")) == ([(1, 3), (0, 2)], {("kept", 0): 2, ("kept", 1): 2})
    assert here.describe_topic("kept").config["retention.ms"] == "-1"
    with Queue(target.address, "kept") as queue:
        assert sorted(task.record.offset for task in take_all(queue, 2)) == [0, 2]
