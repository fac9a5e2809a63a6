"""How the compiled modules read one record. This is the only compiled code that trusts no length in its input.

Every function is given the end of the bytes that it may read, and returns NULL rather than pass it. NULL also stands
for what is merely unusual, such as a padded number. The caller then stops, and the Python code decides on that record.
"""

from libc.stdint cimport int64_t, uint8_t, uint64_t

ctypedef const uint8_t *Cursor


cdef struct Span:
    Cursor data
    Py_ssize_t size  # -1 for null.


cdef struct RecordView:
    int64_t timestamp_delta
    int64_t offset_delta
    Span key
    Span value
    int64_t header_count
    Cursor headers
    Cursor end


cdef inline bint is_moderate(int64_t number) noexcept nogil:
    """Whether the sum of two such numbers fits in 64 bits."""
    return -(<int64_t>1 << 62) < number < <int64_t>1 << 62


cdef inline Cursor read_varint(Cursor at, Cursor end, int max_bytes, int64_t *number) noexcept nogil:
    cdef uint64_t zigzag = 0
    cdef uint8_t byte
    cdef int place
    if at < end and at[0] < 0x80:
        number[0] = at[0] >> 1 ^ -(at[0] & 1)
        return at + 1
    for place in range(max_bytes):
        if at >= end:
            return NULL
        byte = at[0]
        at += 1
        zigzag |= <uint64_t>(byte & 0x7F) << 7 * place
        if byte < 0x80:
            if place and not byte:
                return NULL
            number[0] = <int64_t>(zigzag >> 1) ^ -<int64_t>(zigzag & 1)
            return at
    return NULL


cdef inline Cursor read_span(Cursor at, Cursor end, Span *span) noexcept nogil:
    cdef int64_t size = 0
    at = read_varint(at, end, 5, &size)
    if at == NULL or size < -1 or size > end - at:
        return NULL
    span.data = at
    span.size = <Py_ssize_t>size
    return at + size if size > 0 else at


cdef inline Cursor read_header(Cursor at, Cursor end, Span *name, Span *value) noexcept nogil:
    at = read_span(at, end, name)
    if at == NULL or name.size < 0:
        return NULL
    return read_span(at, end, value)


cdef inline Cursor read_record(Cursor at, Cursor end, RecordView *record) noexcept nogil:
    """Checks all of the record, its headers too, and returns where it ends."""
    cdef Span whole, name, value
    cdef int64_t index
    if read_span(at, end, &whole) == NULL or whole.size < 1:
        return NULL
    end = record.end = whole.data + whole.size
    at = read_varint(whole.data + 1, end, 9, &record.timestamp_delta)
    if at == NULL or not is_moderate(record.timestamp_delta):
        return NULL
    at = read_varint(at, end, 5, &record.offset_delta)
    if at == NULL or record.offset_delta < 0:
        return NULL
    at = read_span(at, end, &record.key)
    if at != NULL:
        at = read_span(at, end, &record.value)
    if at != NULL:
        at = read_varint(at, end, 5, &record.header_count)
    if at == NULL or record.header_count < 0:
        return NULL
    record.headers = at
    for index in range(record.header_count):
        at = read_header(at, end, &name, &value)
        if at == NULL or not is_utf8(name):
            return NULL
    return end if at == end else NULL


cdef inline bint is_utf8(Span text) noexcept nogil:
    """As strict as Python's decoder: no overlong form, no surrogate, and nothing past U+10FFFF."""
    cdef Cursor at = text.data
    cdef Cursor end = text.data + text.size
    cdef uint8_t first, lowest, highest
    cdef int following
    while at < end:
        first = at[0]
        at += 1
        if first < 0x80:
            continue
        following = 1 if first < 0xE0 else 2 if first < 0xF0 else 3
        if first < 0xC2 or first > 0xF4 or following > end - at:
            return False
        lowest = 0xA0 if first == 0xE0 else 0x90 if first == 0xF0 else 0x80
        highest = 0x9F if first == 0xED else 0x8F if first == 0xF4 else 0xBF
        while following:
            if not lowest <= at[0] <= highest:
                return False
            at, following, lowest, highest = at + 1, following - 1, 0x80, 0xBF
    return True
