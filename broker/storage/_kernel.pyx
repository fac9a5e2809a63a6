"""Compaction's key map and its loops over records, compiled. `wire/kernel.py` has the rule that they follow.

The map compares whole keys, so keys with the same hash stay apart. One thread at a time may use it.
"""

from cpython.bytes cimport PyBytes_AS_STRING
from cpython.pystate cimport PyThreadState
from libc.stdint cimport INT32_MAX, INT64_MIN, int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy

from skidway.wire.record_layout cimport Cursor, RecordView, Span, is_moderate, read_record

cdef extern from "Python.h":
    ctypedef struct PyHash_FuncDef:
        Py_hash_t (*hash)(const void *data, Py_ssize_t size) noexcept nogil
    PyHash_FuncDef *PyHash_GetFuncDef()
    PyThreadState *PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState *state) nogil

cdef enum:
    LONGEST_PLAIN_KEY = 63  # As in key_map.py.
    # An entry is an offset, a key's length in one byte, and the key.
    LENGTH_AT = 8
    KEY_AT = 9
    FIRST_SLOTS = 16
    FIRST_ENTRY_BYTES = 128
    # A thread that gives up the interpreter's lock may wait 5 ms to get it back, so a short loop keeps it.
    LONG_LOOP_BYTES = 2 * 1024 * 1024

# The interpreter's own hash has a secret seed, so a producer cannot choose keys that crowd one slot.
cdef PyHash_FuncDef *hasher = PyHash_GetFuncDef()


cdef struct Slot:
    uint32_t hash
    uint32_t entry  # Where the entry begins, plus one. 0 in a free slot.


cdef inline PyThreadState *let_threads_run(Py_ssize_t work_bytes) noexcept:
    return PyEval_SaveThread() if work_bytes >= LONG_LOOP_BYTES else NULL


cdef inline PyThreadState *take_lock_back(PyThreadState *state) noexcept nogil:
    if state != NULL:
        PyEval_RestoreThread(state)
    return NULL


cdef inline uint32_t hash_of(Span key) noexcept nogil:
    return <uint32_t>hasher.hash(key.data, key.size)


cdef Span span_of(bytes key) except *:
    if key is None or len(key) > LONGEST_PLAIN_KEY + 1:
        raise ValueError("a long key must be replaced by its digest")
    return Span(<Cursor>PyBytes_AS_STRING(key), len(key))


cdef class KeyMap:
    cdef Slot *slots  # A power of two of them, at most three quarters in use.
    cdef uint8_t *entries
    cdef Py_ssize_t slot_count, key_count, max_keys, used_bytes, entry_bytes, max_entry_bytes
    cdef object digest

    def __cinit__(self, Py_ssize_t max_keys, Py_ssize_t max_entry_bytes, digest):
        if not (0 < max_keys <= INT32_MAX // 2 and FIRST_ENTRY_BYTES <= max_entry_bytes <= INT32_MAX // 2):
            raise ValueError("a key map's limits are out of range")
        self.max_keys, self.max_entry_bytes, self.digest = max_keys, max_entry_bytes, digest
        self.slots, self.slot_count = <Slot *>calloc(FIRST_SLOTS, sizeof(Slot)), FIRST_SLOTS
        self.entries, self.entry_bytes = <uint8_t *>malloc(FIRST_ENTRY_BYTES), FIRST_ENTRY_BYTES
        if self.slots == NULL or self.entries == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.slots)
        free(self.entries)

    @property
    def size_bytes(self):
        return self.slot_count * sizeof(Slot) + self.entry_bytes

    def put(self, bytes key, int64_t offset):
        cdef Span span = span_of(key)
        return self.store(span, offset) or (self.grow(span.size) and self.store(span, offset))

    def get(self, bytes key):
        return self.look_up(span_of(key))

    def put_records(self, bytes body not None, Py_ssize_t start, Py_ssize_t limit, int64_t base, int64_t lowest):
        if not 0 <= start <= len(body) or not is_moderate(base):
            return start, 0
        cdef Cursor origin = <Cursor>PyBytes_AS_STRING(body)
        cdef Cursor at = origin + start
        cdef Cursor end = origin + len(body)
        cdef RecordView record
        cdef Py_ssize_t passed = 0
        cdef bytes digest = None
        cdef PyThreadState *state = let_threads_run(end - at)
        while passed < limit and at - origin - start < LONG_LOOP_BYTES and read_record(at, end, &record) != NULL:
            if record.key.size >= 0 and base + record.offset_delta >= lowest:
                if record.key.size > LONGEST_PLAIN_KEY:
                    state = take_lock_back(state)
                    digest = self.digest(record.key.data[: record.key.size])
                    record.key = span_of(digest)
                if not self.store(record.key, base + record.offset_delta):
                    break
            at, passed = record.end, passed + 1
        take_lock_back(state)
        return at - origin, passed

    def sift(self, bytes body not None, Py_ssize_t start, Py_ssize_t limit, int64_t base, int64_t mapped_below):
        if not 0 <= start <= len(body) or not is_moderate(base):
            return start, 0, b"", 0, 0
        cdef Cursor origin = <Cursor>PyBytes_AS_STRING(body)
        cdef Cursor at = origin + start
        cdef Cursor end = origin + len(body)
        cdef RecordView record
        cdef Py_ssize_t passed = 0, kept = 0, kept_bytes = 0
        cdef int64_t latest = INT64_MIN
        cdef bint survives
        cdef bytes digest = None
        cdef PyThreadState *state
        cdef char *survivors = <char *>malloc(end - at + 1)
        if survivors == NULL:
            raise MemoryError
        try:
            state = let_threads_run(end - at)
            while passed < limit and at - origin - start < LONG_LOOP_BYTES and read_record(at, end, &record) != NULL:
                survives = True
                if record.key.size >= 0 and base + record.offset_delta < mapped_below:
                    if record.key.size > LONGEST_PLAIN_KEY:
                        state = take_lock_back(state)
                        digest = self.digest(record.key.data[: record.key.size])
                        record.key = span_of(digest)
                    survives = self.look_up(record.key) <= base + record.offset_delta
                    if survives and record.value.size < 0:
                        break
                if survives:
                    memcpy(survivors + kept_bytes, at, record.end - at)
                    kept_bytes += record.end - at
                    kept, latest = kept + 1, max(latest, record.timestamp_delta)
                at, passed = record.end, passed + 1
            take_lock_back(state)
            return at - origin, passed, survivors[:kept_bytes], kept, latest
        finally:
            free(survivors)

    cdef Slot *find(self, Span key, uint32_t hash) noexcept nogil:
        """The key's slot, or the free one where it belongs."""
        cdef size_t mask = self.slot_count - 1
        cdef size_t index = hash & mask
        cdef Cursor entry
        while self.slots[index].entry:
            if self.slots[index].hash == hash:
                entry = self.entries + self.slots[index].entry - 1
                if entry[LENGTH_AT] == key.size and memcmp(entry + KEY_AT, key.data, key.size) == 0:
                    break
            index = (index + 1) & mask
        return self.slots + index

    cdef int64_t look_up(self, Span key) noexcept nogil:
        cdef Slot *slot = self.find(key, hash_of(key))
        cdef int64_t offset = -1
        if slot.entry:
            memcpy(&offset, self.entries + slot.entry - 1, sizeof(offset))
        return offset

    cdef bint store(self, Span key, int64_t offset) noexcept nogil:
        """False if the key is new and there is no room for it without growing."""
        cdef uint32_t hash = hash_of(key)
        cdef Slot *slot = self.find(key, hash)
        if not slot.entry:
            if self.key_count >= self.max_keys or self.is_crowded() or self.lacks_bytes(key.size):
                return False
            self.entries[self.used_bytes + LENGTH_AT] = <uint8_t>key.size
            memcpy(self.entries + self.used_bytes + KEY_AT, key.data, key.size)
            slot.hash, slot.entry = hash, <uint32_t>self.used_bytes + 1
            self.used_bytes += KEY_AT + key.size
            self.key_count += 1
        memcpy(self.entries + slot.entry - 1, &offset, sizeof(offset))
        return True

    cdef bint is_crowded(self) noexcept nogil:
        return self.key_count >= self.slot_count // 4 * 3

    cdef bint lacks_bytes(self, Py_ssize_t key_size) noexcept nogil:
        return self.used_bytes + KEY_AT + key_size > self.entry_bytes

    cdef bint grow(self, Py_ssize_t key_size) noexcept:
        """Makes room for a key, as far as the limits allow. Without the memory for it, the map is simply full."""
        cdef Py_ssize_t size = min(2 * self.entry_bytes, self.max_entry_bytes)
        cdef uint8_t *larger
        cdef PyThreadState *state
        if self.key_count >= self.max_keys:
            return False
        if self.lacks_bytes(key_size):
            larger = <uint8_t *>realloc(self.entries, size)
            if larger == NULL:
                return False
            self.entries, self.entry_bytes = larger, size
        if self.is_crowded():
            state = let_threads_run(self.slot_count * sizeof(Slot))
            self.double_slots()
            take_lock_back(state)
        return True

    cdef void double_slots(self) noexcept nogil:
        cdef size_t mask = 2 * self.slot_count - 1
        cdef size_t index
        cdef Py_ssize_t old
        cdef Slot *slots = <Slot *>calloc(mask + 1, sizeof(Slot))
        if slots == NULL:
            return
        for old in range(self.slot_count):
            if self.slots[old].entry:
                index = self.slots[old].hash & mask
                while slots[index].entry:
                    index = (index + 1) & mask
                slots[index] = self.slots[old]
        free(self.slots)
        self.slots, self.slot_count = slots, mask + 1
