"""The key hash of `partitioner.py`, for the compiled modules."""

from libc.stdint cimport uint8_t, uint32_t


cdef inline uint32_t murmur2(const uint8_t *key, Py_ssize_t size) noexcept nogil:
    cdef uint32_t multiplier = 0x5BD1E995U
    cdef uint32_t state = 0x9747B28CU ^ <uint32_t>size
    cdef uint32_t word
    while size >= 4:
        word = key[0] | <uint32_t>key[1] << 8 | <uint32_t>key[2] << 16 | <uint32_t>key[3] << 24
        word *= multiplier
        state = state * multiplier ^ (word ^ word >> 24) * multiplier
        key += 4
        size -= 4
    if size:
        word = 0
        while size:
            size -= 1
            word = word << 8 | key[size]
        state = (state ^ word) * multiplier
    state = (state ^ state >> 13) * multiplier
    return state ^ state >> 15
