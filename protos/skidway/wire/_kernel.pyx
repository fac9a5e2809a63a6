"""The loops that read records, compiled. `kernel.py` has the rule that keeps them equal to the Python ones."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.pystate cimport PyThreadState
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport INT32_MAX, INT64_MAX, INT64_MIN, int32_t, int64_t, uint8_t
from libc.string cimport memcmp, memcpy, memset

from skidway.wire.murmur2 cimport murmur2 as hash_key
from skidway.wire.record_layout cimport Cursor, RecordView, Span, is_moderate, read_header, read_record

cdef extern from "Python.h":
    """
    /* A tuple of strings, bytes and numbers can be in no cycle, so the garbage collector need not walk it. */
    static PyObject *new_untracked_tuple(PyObject *kind, Py_ssize_t size) {
        PyObject *made = ((PyTypeObject *)kind)->tp_alloc((PyTypeObject *)kind, size);
        if (made != NULL) {
            PyObject_GC_UnTrack(made);
    #if PY_VERSION_HEX >= 0x030E0000
            ((PyTupleObject *)made)->ob_hash = -1;
    #endif
        }
        return made;
    }
    """
    object new_untracked_tuple(object kind, Py_ssize_t size)
    PyThreadState *PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState *state) nogil

cdef enum:
    # A thread that gives up the interpreter's lock may wait 5 ms to get it back, so a short loop keeps it.
    LONG_LOOP_BYTES = 2 * 1024 * 1024


cdef inline PyThreadState *let_threads_run(Py_ssize_t work_bytes) noexcept:
    return PyEval_SaveThread() if work_bytes >= LONG_LOOP_BYTES else NULL


cdef inline void take_lock_back(PyThreadState *state) noexcept nogil:
    if state != NULL:
        PyEval_RestoreThread(state)


cdef Cursor locate(bytes body, Py_ssize_t start, Py_ssize_t stop) except NULL:
    if body is None or not 0 <= start <= stop <= len(body):
        raise IndexError("the records lie outside their bytes")
    return <Cursor>PyBytes_AS_STRING(body)


def murmur2(bytes key not None):
    return hash_key(<Cursor>PyBytes_AS_STRING(key), len(key))


# Checking


def validate(body, Py_ssize_t start, int64_t first, int64_t count, bint needs_key, int64_t max_headers, int64_t steps):
    cdef Py_buffer view
    cdef RecordView record
    cdef Cursor at, end
    cdef int64_t number = first, taken = 0, earliest = INT64_MAX, latest = INT64_MIN
    cdef PyThreadState *state
    PyObject_GetBuffer(body, &view, PyBUF_SIMPLE)
    if 0 <= start <= view.len:
        at, end = <Cursor>view.buf + start, <Cursor>view.buf + view.len
        state = let_threads_run(end - at)
        while number < count and taken < steps and read_record(at, end, &record) != NULL:
            if record.offset_delta != number or record.header_count > max_headers or needs_key and record.key.size < 0:
                break
            earliest, latest = min(earliest, record.timestamp_delta), max(latest, record.timestamp_delta)
            at, number, taken = record.end, number + 1, taken + 1 + record.header_count
        take_lock_back(state)
        start = at - <Cursor>view.buf
    PyBuffer_Release(&view)
    return start, number, taken, earliest, latest


def scan(bytes body, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t limit, int64_t lowest_delta, int64_t end_delta):
    cdef Cursor origin = locate(body, start, stop)
    cdef Cursor at = origin + start
    cdef RecordView record
    cdef Py_ssize_t count = 0
    cdef int64_t last_delta = -1
    cdef PyThreadState *state = let_threads_run(stop - start)
    while count < limit and read_record(at, origin + stop, &record) != NULL:
        if not lowest_delta <= record.offset_delta < end_delta:
            break
        at, count, last_delta = record.end, count + 1, record.offset_delta
    take_lock_back(state)
    return at - origin, count, last_delta


# Into objects


cdef inline object as_bytes(Span span):
    return None if span.size < 0 else PyBytes_FromStringAndSize(<const char *>span.data, span.size)


cdef inline void put(object items, Py_ssize_t index, object item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(items, index, item)


cdef tuple headers_of(RecordView *record):
    cdef Span name, value
    cdef Cursor at = record.headers
    cdef Py_ssize_t index
    cdef tuple headers = PyTuple_New(record.header_count)
    for index in range(record.header_count):
        at = read_header(at, record.end, &name, &value)
        put(headers, index, (PyUnicode_DecodeUTF8(<const char *>name.data, name.size, NULL), as_bytes(value)))
    return headers


def decode(
    type kind not None,
    bytes body,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t limit,
    topic,
    partition,
    int64_t base_offset,
    int64_t base_timestamp,
):
    cdef Cursor origin = locate(body, start, stop)
    cdef Cursor at = origin + start
    cdef RecordView record
    cdef list records = []
    cdef int64_t timestamp_delta = 0
    cdef object timestamp = base_timestamp
    if not issubclass(kind, tuple):
        raise TypeError("records are tuples")
    if not (is_moderate(base_offset) and is_moderate(base_timestamp)):
        return records, start
    while len(records) < limit and read_record(at, origin + stop, &record) != NULL:
        if record.timestamp_delta != timestamp_delta:
            timestamp_delta = record.timestamp_delta
            timestamp = base_timestamp + timestamp_delta
        made = new_untracked_tuple(kind, 7)
        put(made, 0, topic)
        put(made, 1, partition)
        put(made, 2, base_offset + record.offset_delta)
        put(made, 3, timestamp)
        put(made, 4, as_bytes(record.key))
        put(made, 5, as_bytes(record.value))
        put(made, 6, headers_of(&record) if record.header_count else ())
        records.append(made)
        at = record.end
    return records, at - origin


def keys_or_values(runs, bint keys):
    cdef list items = []
    cdef RecordView record
    cdef Cursor at, end
    for run in runs:
        body, start, stop = run.body, run.start, run.stop
        at = locate(body, start, stop)
        at, end = at + <Py_ssize_t>start, at + <Py_ssize_t>stop
        while at != end:
            if (at := read_record(at, end, &record)) == NULL:
                raise ValueError("a run holds a record that was not scanned")
            items.append(as_bytes(record.key if keys else record.value))
    return items


def starts(bytes body, Py_ssize_t start, Py_ssize_t limit):
    cdef Cursor origin = locate(body, start, start)
    cdef Cursor at = origin + start
    cdef RecordView record
    cdef list found = [start]
    while len(found) <= limit and (at := read_record(at, origin + len(body), &record)) != NULL:
        found.append(at - origin)
    return found


def keys(bytes body, Py_ssize_t start, Py_ssize_t stop):
    cdef Cursor origin = locate(body, start, stop)
    cdef Cursor at = origin + start
    cdef RecordView record
    cdef list found = []
    while (at := read_record(at, origin + stop, &record)) != NULL:
        found.append(as_bytes(record.key))
    return found


def header_values(bytes body, Py_ssize_t start, Py_ssize_t stop, bytes wanted not None):
    cdef Cursor origin = locate(body, start, stop)
    cdef Cursor at = origin + start
    cdef RecordView record
    cdef Span name, value, last
    cdef Py_ssize_t index
    cdef list found = []
    while read_record(at, origin + stop, &record) != NULL:
        at, last = record.headers, Span(NULL, -1)
        for index in range(record.header_count):
            at = read_header(at, record.end, &name, &value)
            if name.size == len(wanted) and memcmp(name.data, PyBytes_AS_STRING(wanted), name.size) == 0:
                last = Span(value.data, max(value.size, 0))
        found.append(as_bytes(last))
    return found


# Into Arrow's layout. One pass measures, with every pointer NULL, and a second over the same bytes fills.


cdef struct Strings:
    uint8_t *validity
    int32_t *offsets
    uint8_t *data
    int64_t count
    int64_t size


cdef struct Table:
    Strings topics, keys, values, header_names, header_values
    int32_t *partitions
    int32_t *header_offsets
    int64_t *offsets
    int64_t *timestamps


cdef inline void add_string(Strings *column, Span span) noexcept nogil:
    if span.size >= 0:
        if column.data != NULL:
            column.validity[column.count >> 3] |= 1 << (column.count & 7)
            memcpy(column.data + column.size, span.data, span.size)
        column.size += span.size
    column.count += 1
    if column.data != NULL:
        column.offsets[column.count] = <int32_t>column.size


cdef int add_run(Table *table, tuple run) except -1:
    cdef bytes topic, body
    cdef Py_ssize_t start, stop
    cdef int32_t partition
    cdef int64_t base_offset, base_timestamp, row, index
    cdef bint one_timestamp
    topic, partition, body, start, stop, base_offset, base_timestamp, one_timestamp = run
    cdef Cursor at = locate(body, start, stop) + start
    cdef Cursor end = at + (stop - start)
    cdef Span name, value, topic_name = Span(locate(topic, 0, 0), len(topic))
    cdef RecordView record
    if not (is_moderate(base_offset) and is_moderate(base_timestamp)):
        raise OverflowError("a run's offsets or timestamps are out of range")
    cdef PyThreadState *state = let_threads_run(stop - start)
    while at != end and read_record(at, end, &record) != NULL:
        row = table.keys.count
        add_string(&table.topics, topic_name)
        add_string(&table.keys, record.key)
        add_string(&table.values, record.value)
        at = record.headers
        for index in range(record.header_count):
            at = read_header(at, record.end, &name, &value)
            add_string(&table.header_names, name)
            add_string(&table.header_values, value)
        if table.offsets != NULL:
            table.partitions[row] = partition
            table.offsets[row] = base_offset + record.offset_delta
            table.timestamps[row] = base_timestamp + (0 if one_timestamp else record.timestamp_delta)
            table.header_offsets[row + 1] = <int32_t>table.header_names.count
    take_lock_back(state)
    if at != end:
        raise ValueError("a run holds a record that was not scanned")
    return 0


cdef bytes new_buffer(int64_t size, void **start, Py_ssize_t zeroed):
    cdef bytes buffer = PyBytes_FromStringAndSize(NULL, size)
    start[0] = PyBytes_AS_STRING(buffer)
    memset(start[0], 0, zeroed)
    return buffer


cdef tuple allocate(Strings *column):
    cdef int64_t count = column.count, size = column.size
    if max(count, size) > INT32_MAX:
        raise OverflowError("a column passes 2 GiB")
    column.count = column.size = 0
    return (
        new_buffer((count + 7) // 8, <void **>&column.validity, (count + 7) // 8),
        new_buffer(4 * (count + 1), <void **>&column.offsets, 4),
        new_buffer(size, <void **>&column.data, 0),
    )


def columns(runs):
    # Copied into plain tuples of numbers and bytes, so that nothing can change between the passes.
    cdef list fixed = [
        (run.topic.encode(), run.partition, run.body, <Py_ssize_t>run.start, <Py_ssize_t>run.stop)
        + (run.base_offset, run.base_timestamp, run.one_timestamp)
        for run in runs
    ]
    cdef Table table
    memset(&table, 0, sizeof(Table))
    for each in fixed:
        add_run(&table, each)
    cdef int64_t rows = table.keys.count
    buffers = (
        allocate(&table.topics),
        new_buffer(4 * rows, <void **>&table.partitions, 0),
        new_buffer(8 * rows, <void **>&table.offsets, 0),
        new_buffer(8 * rows, <void **>&table.timestamps, 0),
        allocate(&table.keys),
        allocate(&table.values),
        new_buffer(4 * (rows + 1), <void **>&table.header_offsets, 4),
        allocate(&table.header_names),
        allocate(&table.header_values),
    )
    for each in fixed:
        add_run(&table, each)
    return buffers
