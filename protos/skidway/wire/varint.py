"""The zigzag base-128 integers inside records. Hot loops inline the one- and two-byte cases and come here for more."""

from __future__ import annotations


def encode_varint(value: int) -> bytes:
    if not -(1 << 63) <= value < 1 << 63:
        raise OverflowError(f"{value} does not fit in 64 bits")
    return encode_unsigned((value << 1) ^ (value >> 63))


def encode_unsigned(rest: int) -> bytes:
    encoded = bytearray()
    while rest > 0x7F:
        encoded.append(rest & 0x7F | 0x80)
        rest >>= 7
    encoded.append(rest)
    return bytes(encoded)


def read_zigzag(data: bytes, position: int, max_bytes: int = 5) -> tuple[int, int]:
    """The number still in zigzag form (2n, or -2n - 1 if n is negative), and the position after it."""
    value = shift = 0
    while True:
        byte = data[position]
        position += 1
        if byte < 0x80:
            return value | byte << shift, position
        value |= (byte & 0x7F) << shift
        shift += 7
        if shift == 7 * max_bytes:
            raise ValueError("a number is too long")


def read_varint(data: bytes, position: int, max_bytes: int = 5) -> tuple[int, int]:
    """The number and the position after it. Raises IndexError or ValueError if it is malformed."""
    value, position = read_zigzag(data, position, max_bytes)
    return (value >> 1) ^ -(value & 1), position
