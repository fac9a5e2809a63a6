"""Torn tails, flipped bits, lost files and wrong indexes."""

import copy
import random

import pytest

from skidway.broker.storage import scrub
from skidway.broker.storage.files import FORMAT_VERSION, DamagedFile, NewerFormat, envelop, read_checked, write_checked
from skidway.wire.batch import stamp
from skidway.wire.errors import Code, Fault
from tests.simulation.disk import SimulatedDisk
from tests.unit.storage.rig import batch, code_of

SIZE = len(batch(b"." * 100))


def test_a_tail_cut_at_any_byte_or_padded_with_zeros_is_trimmed(new_rig):
    written = new_rig()
    written.fill(2)
    written.flush()
    written.maintain()
    # Its value holds a batch that would fit right after it, which must not be taken for one.
    written.append(stamp(batch(b"impostor"), 3, 1))
    (path,) = written.paths()
    whole = written.disk.size(path)  # Its last two bytes are zeros, which padding would restore.
    for size, padding in [(size, padding) for size in range(2 * SIZE, whole - 2) for padding in (0, 600)]:
        disk = copy.deepcopy(written.disk)
        disk.truncate(path, size)
        disk.truncate(path, size + padding)
        rig = new_rig(disk=disk)
        assert (rig.store.intact, rig.log.damage, disk.size(path)) == (True, None, 2 * SIZE)
        rig.fill(1)
        assert rig.offsets() == [0, 1, 2]


@pytest.mark.parametrize("stop", ["running", "closed", "crashed"])
@pytest.mark.parametrize("victim", [0, 2, 4])
def test_a_flipped_bit_in_any_byte_is_never_served_and_costs_only_its_batch(new_rig, stop, victim):
    size = len(batch(b"value", b"value"))
    for position in range(victim * size, (victim + 1) * size):
        rig = new_rig(position)
        for epoch in (1, 1, 4, 9, 9):
            rig.append(b"value", b"value", epoch=epoch)
        good = rig.read()
        rig.flush()
        rig.maintain()
        if stop == "closed":
            rig.close()
        rig.disk.flip_bit(rig.paths()[0], position)
        if stop != "running":
            rig.open()
        if victim:
            assert rig.read() == good[: victim * size]
        with pytest.raises(Fault, match=f"offsets {2 * victim} to {2 * victim + 1} .* resume at offset") as raised:
            rig.read(2 * victim + 1)
        assert raised.value.code == Code.LOG_DAMAGED
        assert rig.read(2 * victim + 2) == good[(victim + 1) * size :]
        rig.maintain()
        assert rig.damage_reports == [(2 * victim, 2 * victim + 2)]
        assert rig.append(b"more", epoch=9).base_offset == 10
        assert (rig.offsets(10), rig.log.end_of_epoch(4)) == ([10], (4, 6))


def test_a_flipped_bit_in_the_offset_of_a_compacted_batch_is_not_served(new_rig):
    rig = new_rig(cleanup_policy="compact", segment_ms=1000)
    rig.append((b"kept", b"v"))
    for _ in range(20):
        rig.append((b"k", b"v"))
    rig.maintain(1000)
    assert rig.offsets() == [0, 20]
    rig.disk.flip_bit(rig.paths()[0], 7, bit=1)  # Offset 2 would still be in order.
    assert code_of(rig.read, 0) == Code.LOG_DAMAGED


def test_damage_written_just_before_a_crash_is_not_taken_for_a_torn_tail(rig):
    rig.fill(10)
    rig.disk.flip_bit(rig.paths()[0], 4 * SIZE + 100)
    rig.open()
    assert (rig.log.damage, rig.offsets(5)) == ((4, 5), [5, 6, 7, 8, 9])


@pytest.mark.parametrize("filling", [bytes(1000), random.Random(1).randbytes(1000)], ids=["zeros", "noise"])
def test_the_scrub_finds_a_ruined_stretch_and_truncating_there_repairs_it(new_rig, filling):
    leader, rig = new_rig(), new_rig(segment_bytes=50_000)
    leader.fill(600)
    rig.follow(leader)
    rig.restart()
    rig.disk.write(rig.paths()[0], 95 * SIZE - 10, filling)
    rig.maintain()
    assert rig.damage_reports == [(94, 101)]
    rig.restart()
    assert rig.log.damage == (94, 101) and rig.offsets(101) == list(range(101, 600))
    rig.truncate(rig.log.damage.start_offset)
    assert (rig.log.damage, rig.log.end_offset) == (None, 94)
    rig.follow(leader)
    assert rig.read() == leader.read()


def test_the_scrub_is_throttled_and_comes_again_after_a_day(new_rig, monkeypatch):
    monkeypatch.setattr(scrub, "BYTES_PER_CALL", 1)
    rig = new_rig(segment_bytes=1024)
    rig.fill(18)
    rig.disk.flip_bit(rig.paths()[2], 100)
    for expected in ([], [], [(12, 13)]):
        rig.maintain(1000)
        assert rig.damage_reports == expected
    rig.disk.flip_bit(rig.paths()[0], 100)
    rig.maintain(1000)
    assert rig.log.damage == (12, 13)
    rig.maintain(scrub.INTERVAL_MS)
    assert rig.log.damage == (0, 1)


@pytest.mark.parametrize("clean", [True, False])
@pytest.mark.parametrize(("harm", "damage"), [("remove", (6, 12)), ("shorten", (8, 12))])
def test_a_lost_or_short_inner_segment_is_reported_and_what_follows_is_kept(new_rig, clean, harm, damage):
    rig = new_rig(segment_bytes=1024)
    rig.fill(20)
    rig.close() if clean else rig.maintain()
    path = rig.paths()[1]
    rig.disk.remove(path) if harm == "remove" else rig.disk.truncate(path, 2 * SIZE + 5)
    rig.open()
    assert (rig.store.intact, rig.log.damage, rig.offsets(12)) == (False, damage, list(range(12, 20)))
    rig.truncate(damage[0])
    rig.fill(2)
    rig.restart()
    assert (rig.store.intact, rig.offsets()) == (True, list(range(damage[0] + 2)))


@pytest.mark.parametrize("clean", [True, False])
@pytest.mark.parametrize("size", [0, 3 * SIZE, 3 * SIZE + 30, 3 * SIZE + 90])
def test_a_shortened_flushed_tail_is_noticed(rig, clean, size):
    rig.fill(5)
    rig.flush()
    rig.close() if clean else rig.maintain()
    rig.disk.truncate(rig.paths()[0], size)
    rig.open()
    assert (rig.store.intact, rig.log.end_offset, rig.log.high_watermark) == (False, size // SIZE, size // SIZE)
    rig.fill(1)
    assert rig.offsets() == list(range(size // SIZE + 1))


def test_a_missing_log_directory_is_noticed(rig):
    rig.fill(1)
    rig.close()
    directory = rig.log.state.name.directory
    for path in rig.disk.files(directory):
        rig.disk.remove(path)
    rig.disk.remove_dir(directory)
    rig.open()
    assert not rig.store.intact


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("harm", ["empty", "remove", "scramble", "one bit", "swap"])
def test_a_wrong_index_changes_no_answer_and_is_rebuilt(new_rig, running, harm):
    rig = new_rig(segment_bytes=100_000)
    for number in range(60):
        rig.append(bytes(4000), at=1000 + number * 10 - number % 3 * 15)

    def answers():
        return [(rig.read(n, 1), rig.offset_for_time(1000 + 10 * n, 60)) for n in range(59, -1, -1)]

    expected = answers()
    rig.restart()
    first, second = rig.paths(".idx")[:2]
    original = rig.disk.files()[first]
    {
        "empty": lambda: rig.disk.truncate(first, 0),
        "remove": lambda: rig.disk.remove(first),
        "scramble": lambda: rig.disk.write(first, 0, random.Random(1).randbytes(len(original))),
        "one bit": lambda: rig.disk.flip_bit(first, len(original) // 2),
        "swap": lambda: rig.disk.write(first, 0, rig.disk.files()[second]),
    }[harm]()
    if not running:
        rig.open()
    assert answers() == expected
    rig.run(rig.log.save())
    assert (rig.disk.files()[first], rig.log.damage) == (original, None)


@pytest.mark.parametrize("lost", [["state"], ["checkpoint"], ["state", "checkpoint"]])
@pytest.mark.parametrize("harm", ["remove", "flip"])
def test_the_log_is_rebuilt_from_its_batches_if_its_bookkeeping_is_lost(new_rig, lost, harm):
    rig = new_rig(segment_bytes=1024)
    for sequence in range(30):
        rig.fill(1, epoch=1 + sequence // 10, producer=(7, 0, sequence))
    rig.log.advance_start(6)
    rig.maintain()
    rig.close()
    for path in [path for name in lost for path in rig.paths(name)]:
        rig.disk.remove(path) if harm == "remove" else rig.disk.flip_bit(path, 40)
    rig.open()
    assert (rig.offsets(), rig.log.end_of_epoch(2)) == (list(range(6, 30)), (2, 20))
    assert rig.append(b"v", epoch=3, producer=(7, 0, 29)).duplicate
    assert rig.store.intact == ("checkpoint" not in lost)


@pytest.mark.parametrize("name", ["state", "checkpoint"])
def test_a_newer_format_is_refused_untouched(rig, name):
    rig.fill(1)
    rig.store.create("later", "cd" * 16, 0, rig.config).reset(5)
    rig.close()
    rig.disk.write(rig.paths()[-1], SIZE, b"a torn tail that would be repaired")
    path = rig.paths(name)[0]
    rig.disk.create(path)
    rig.disk.write(path, 0, envelop(b"who knows", version=FORMAT_VERSION + 1))
    before = rig.disk.files()
    with pytest.raises(NewerFormat, match=f"format {FORMAT_VERSION + 1}"):
        rig.open()
    assert rig.disk.files() == before


def test_a_checked_file_notices_every_flipped_bit():
    disk = SimulatedDisk(random.Random(0))
    assert read_checked(disk, "identity") is None
    write_checked(disk, "identity", b"node 1")
    disk.power_cut(lose_everything_unsynced=True)
    for position in range(disk.size("identity")):
        for bit in range(8):
            disk.flip_bit("identity", position, bit)
            with pytest.raises(DamagedFile):
                read_checked(disk, "identity")
            disk.flip_bit("identity", position, bit)
    assert read_checked(disk, "identity") == b"node 1"


def test_a_time_look_up_does_not_skip_damage_silently(rig):
    for at in (10, 20, 30):
        rig.append(b"." * 100, at=at)
    rig.disk.flip_bit(rig.paths()[0], SIZE + 100)
    assert rig.offset_for_time(10, 3) == (0, 10)
    assert code_of(rig.offset_for_time, 15, 3) == Code.LOG_DAMAGED


@pytest.mark.parametrize("seed", range(40))
def test_after_any_harm_each_offset_gives_its_own_batch_or_an_error_and_a_replica_mends_it(new_rig, seed):
    rng = random.Random(seed)
    leader, rig = new_rig(), new_rig(seed, segment_bytes=rng.choice([3000, 40_000]))
    for number in range(40):
        leader.append(rng.randbytes(rng.choice([10, 300, 5000])), epoch=number // 9)
    rig.follow(leader)
    rig.flush()
    rng.choice([rig.close, rig.maintain])()
    for _ in range(rng.randint(1, 3)):
        path, content = rng.choice([item for item in rig.disk.files().items() if item[1]])
        position, size = rng.randrange(len(content)), rng.choice([1, 20, 600])
        harm = rng.choice(["noise", "noise", "zeros", "cut", "remove"])
        if harm in ("noise", "zeros"):
            rig.disk.write(path, position, rng.randbytes(size) if harm == "noise" else bytes(size))
        else:
            rig.disk.truncate(path, position) if harm == "cut" else rig.disk.remove(path)
    rig.open()
    assert (rig.log.start_offset, rig.log.end_offset) == (0, 40) or not rig.store.intact
    for offset in rng.sample(
        range(rig.log.start_offset, rig.log.end_offset), rig.log.end_offset - rig.log.start_offset
    ):
        if code_of(rig.read, offset, 1) != Code.LOG_DAMAGED:
            assert rig.read(offset, 1) == leader.read(offset, 1)
    if rig.log.damage:
        rig.truncate(rig.log.damage.start_offset)
    rig.follow(leader)
    rig.restart()
    assert rig.read() == leader.read(rig.log.start_offset)
