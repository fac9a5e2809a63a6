from collections.abc import Callable

class KeyMap:
    def __init__(self, max_keys: int, max_entry_bytes: int, digest: Callable[[bytes], bytes]) -> None: ...
    @property
    def size_bytes(self) -> int: ...
    def put(self, key: bytes, offset: int) -> bool: ...
    def get(self, key: bytes) -> int: ...
    def put_records(self, body: bytes, start: int, limit: int, base: int, lowest: int) -> tuple[int, int]:
        """Maps the keys of at most `limit` records, from offset `lowest` on. Stops at one that needs more room.

        Returns the position of the next record, and how many were passed.
        """

    def sift(
        self, body: bytes, start: int, limit: int, base: int, mapped_below: int
    ) -> tuple[int, int, bytes, int, int]:
        """Passes at most `limit` records, dropping those with a newer one. Stops at a tombstone that has none.

        Returns the position of the next record and how many were passed; then the bytes of the survivors, their
        number, and their highest timestamp delta.
        """
