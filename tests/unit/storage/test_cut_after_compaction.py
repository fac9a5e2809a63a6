from skidway.broker.replication.following import cut


def test_a_follower_cut_into_what_it_has_compacted_starts_again(new_rig):
    rig = new_rig(cleanup_policy="compact", segment_bytes=1024)
    for key in (b"k", b"other", b"k", b"last"):
        rig.append((key, bytes(900)))
    rig.maintain(1000)
    assert rig.offsets() == [1, 2, 3]
    cut(rig.log, 3)
    assert rig.offsets() == [1, 2]
    cut(rig.log, 2)
    assert rig.log.end_offset == 0
