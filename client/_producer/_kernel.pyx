"""`appender.py`, compiled: records are encoded straight into their batch's bytes.

There is no lock. From looking at a batch until the record is in it, this code neither gives up the interpreter's lock
nor runs any Python, so no other thread, signal handler or `__del__` sees a batch half changed.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.time cimport time_ns
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy

from skidway.wire.murmur2 cimport murmur2
from skidway.wire.record_layout cimport Cursor, Span


# Encoding


cdef inline uint64_t zigzag(int64_t number) noexcept nogil:
    return <uint64_t>number << 1 ^ <uint64_t>(number >> 63)


cdef inline Py_ssize_t varint_size(int64_t number) noexcept nogil:
    cdef uint64_t rest = zigzag(number) >> 7
    cdef Py_ssize_t size = 1
    while rest:
        rest, size = rest >> 7, size + 1
    return size


cdef inline uint8_t *write_varint(uint8_t *at, int64_t number) noexcept nogil:
    cdef uint64_t rest = zigzag(number)
    while rest > 0x7F:
        at[0] = rest & 0x7F | 0x80
        at, rest = at + 1, rest >> 7
    at[0] = rest
    return at + 1


cdef inline Py_ssize_t span_size(Span span) noexcept nogil:
    return varint_size(span.size) + max(span.size, 0)


cdef inline uint8_t *write_span(uint8_t *at, Span span) noexcept nogil:
    at = write_varint(at, span.size)
    if span.size <= 0:
        return at
    memcpy(at, span.data, span.size)
    return at + span.size


cdef inline int view(object item, Span *span) except -1:
    """The bytes of None, bytes or a str, which last as long as the object."""
    if item is None:
        span.data, span.size = NULL, -1
    elif isinstance(item, bytes):
        span.data, span.size = <Cursor>PyBytes_AS_STRING(item), PyBytes_GET_SIZE(item)
    else:
        span.data = <Cursor>PyUnicode_AsUTF8AndSize(item, &span.size)
    return 0


cdef Py_ssize_t put_headers(uint8_t *at, tuple headers) except -1:
    """Returns their size, and writes them unless `at` is NULL."""
    cdef Span name, value
    cdef Py_ssize_t size = 0
    cdef tuple pair
    for pair in headers:
        view(pair[0], &name)
        view(pair[1], &value)
        if at != NULL:
            write_span(write_span(at + size, name), value)
        size += span_size(name) + span_size(value)
    return size


cdef class BatchBody:
    cdef readonly Py_ssize_t count, size
    cdef public Py_ssize_t room
    cdef readonly int64_t base_timestamp, max_timestamp
    cdef int64_t visit
    cdef uint8_t *data
    cdef Py_ssize_t capacity

    def __dealloc__(self):
        free(self.data)

    cdef int reserve(self, Py_ssize_t needed) except -1:
        cdef Py_ssize_t capacity = max(needed, min(4 * needed, self.size + max(self.room, 0)))
        cdef void *moved = realloc(self.data, capacity)
        if moved == NULL:
            raise MemoryError
        self.data, self.capacity = <uint8_t *>moved, capacity
        return 0

    def begin(self, bytes record not None, int64_t timestamp, Py_ssize_t room):
        if timestamp < 0 or not record:
            raise ValueError("a batch begins with a record, at a time after 1970")
        self.count, self.size, self.room = 0, 0, room
        self.reserve(len(record))
        memcpy(self.data, PyBytes_AS_STRING(record), len(record))
        self.count, self.size = 1, len(record)
        self.base_timestamp = self.max_timestamp = timestamp

    def take_body(self):
        body = PyBytes_FromStringAndSize(<char *>self.data, self.size if self.data != NULL else 0)
        self.drop_body()
        return body

    cpdef drop_body(self):
        free(self.data)
        self.data, self.capacity, self.room = NULL, 0, 0


cdef class OpenBatches:
    cdef public list open
    cdef public Py_ssize_t count
    cdef public bint compacted
    cdef public uint64_t turn

    def take_turns(self, uint64_t turns):
        self.turn += turns
        return self.turn - turns


cdef class Place:
    cdef public object _batch
    cdef public Py_ssize_t _index


cdef class Appender:
    cdef public dict topics
    cdef public bint closed
    cdef public int64_t used
    cdef readonly int64_t capacity
    cdef int64_t visits
    cdef type handle

    def __init__(self, int64_t capacity, type handle not None, lock):
        self.topics, self.capacity, self.handle = {}, capacity, handle

    cdef bint put(self, BatchBody batch, int64_t timestamp, Span key, Span value, tuple headers) except -1:
        if batch is None or batch.data == NULL or timestamp < 0 or self.closed:
            return False
        cdef int64_t delta = timestamp - batch.base_timestamp
        cdef Py_ssize_t header_count = len(headers)
        cdef Py_ssize_t inner = 1 + varint_size(delta) + varint_size(batch.count) + span_size(key) + span_size(value)
        inner += varint_size(header_count) + (put_headers(NULL, headers) if header_count else 0)
        cdef Py_ssize_t size = varint_size(inner) + inner
        if size > batch.room or size > self.capacity - self.used:
            return False
        if batch.size + size > batch.capacity:
            batch.reserve(batch.size + size)
        cdef uint8_t *at = write_varint(batch.data + batch.size, inner)
        at[0] = 0
        at = write_varint(write_varint(at + 1, delta), batch.count)
        at = write_varint(write_span(write_span(at, key), value), header_count)
        if header_count:
            put_headers(at, headers)
        batch.count += 1
        batch.size += size
        batch.room -= size
        batch.max_timestamp = max(batch.max_timestamp, timestamp)
        batch.visit = 0
        self.used += size
        return True

    def add(self, BatchBody batch, int64_t timestamp, key, value, tuple headers not None):
        cdef Span key_span, value_span
        view(key, &key_span)
        view(value, &value_span)
        return batch.count - 1 if self.put(batch, timestamp, key_span, value_span, headers) else None

    def add_if_usual(self, topic, key, value):
        cdef Span key_span, value_span
        if not (type(topic) is str and is_usual(key) and is_usual(value)):
            return None
        try:
            view(key, &key_span)
            view(value, &value_span)
        except UnicodeEncodeError:
            return None
        cdef Place handle = self.handle()  # First, because making an object may run the garbage collector.
        cdef OpenBatches buffer = self.topics.get(topic)
        if buffer is None or buffer.count < 1 or key is None and buffer.compacted:
            return None
        cdef BatchBody batch = buffer.open[buffer.turn % buffer.count if key is None else hashed(key_span, buffer)]
        if not self.put(batch, time_ns() // 1_000_000, key_span, value_span, ()):
            return None
        buffer.turn += key is None
        handle._batch, handle._index = batch, batch.count - 1
        return handle

    def add_many(self, OpenBatches buffer not None, list partitions not None, rows, Py_ssize_t at, now_ms, latest_ms):
        cdef ColumnView keys = ColumnView(rows.keys), values = ColumnView(rows.values)
        cdef list all_headers = rows.headers, timestamps = rows.timestamps, batches = []
        cdef dict firsts = {}
        cdef int64_t now = now_ms, latest = latest_ms, timestamp
        cdef Span key, value
        cdef BatchBody batch
        cdef bint is_first
        self.visits += 1
        cdef int64_t visit = self.visits
        while 0 <= at < len(partitions):
            batch, timestamp = buffer.open[partitions[at]], now
            if timestamps is not None and timestamps[at] is not None:
                timestamp = timestamps[at]
            headers = () if all_headers is None else <tuple?>all_headers[at]
            keys.read(at, &key)
            values.read(at, &value)
            if batch is None or timestamp > latest or key.size < 0 and buffer.compacted:
                break
            is_first = batch.visit != visit
            if is_first and batch in firsts or not self.put(batch, timestamp, key, value, headers):
                break
            batch.visit = visit
            if is_first:
                firsts[batch] = batch.count - 1
            batches.append(batch)
            at += 1
        return batches, firsts


cdef inline bint is_usual(object item) noexcept:
    return type(item) is bytes or item is None or type(item) is str


cdef inline uint64_t hashed(Span key, OpenBatches buffer) noexcept:
    return (murmur2(key.data, key.size) & 0x7FFFFFFF) % <uint64_t>buffer.count


# Columns


@cython.final
cdef class ColumnView:
    """Reads a list, an `ArrowColumn`, or None for a column of nulls. Arrow's offsets are checked, not trusted."""

    cdef list items
    cdef bint is_arrow
    cdef Py_buffer validity, offsets, data
    cdef Py_ssize_t first

    def __cinit__(self, column):
        if column is None or type(column) is list:
            self.items = column
            return
        self.is_arrow = True
        self.first, validity, offsets, data = column.buffers()
        PyObject_GetBuffer(validity, &self.validity, PyBUF_SIMPLE)
        PyObject_GetBuffer(data, &self.data, PyBUF_SIMPLE)
        PyObject_GetBuffer(offsets, &self.offsets, PyBUF_SIMPLE)

    def __dealloc__(self):
        PyBuffer_Release(&self.validity)
        PyBuffer_Release(&self.offsets)
        PyBuffer_Release(&self.data)

    cdef int read(self, Py_ssize_t index, Span *span) except -1:
        cdef int64_t bounds[2]
        if not self.is_arrow:
            return view(None if self.items is None else self.items[index], span)
        if index < 0 or not 0 <= self.first < self.offsets.len // 8 - 1 - index:
            raise IndexError("an Arrow array has too few offsets")
        index += self.first
        if index >> 3 < self.validity.len and not (<Cursor>self.validity.buf)[index >> 3] >> (index & 7) & 1:
            return view(None, span)
        memcpy(bounds, <Cursor>self.offsets.buf + 8 * index, sizeof(bounds))
        if not 0 <= bounds[0] <= bounds[1] <= self.data.len:
            raise ValueError("an Arrow array's offsets lie outside its data")
        span.data, span.size = <Cursor>self.data.buf + bounds[0], bounds[1] - bounds[0]
        return 0


def is_plain(list items not None):
    for item in items:
        if type(item) is not bytes and item is not None:
            return False
    return True


def choose_partitions(OpenBatches buffer not None, keys, Py_ssize_t length):
    cdef ColumnView column = ColumnView(keys)
    cdef list partitions = [None] * length
    cdef Py_ssize_t index
    cdef Span key
    if buffer.count < 1:
        raise ValueError("a topic has no partitions")
    for index in range(length):
        column.read(index, &key)
        partitions[index] = buffer.turn % buffer.count if key.size < 0 else hashed(key, buffer)
        buffer.turn += key.size < 0
    return partitions
