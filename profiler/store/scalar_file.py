"""Append scalars to one of TensorBoard's event files.

Its format is stable and small, so it is written here. TensorBoard's public writer starts a thread, takes 40 MB, and
imports TensorFlow where it finds it.
"""

import os
import struct
import time
from pathlib import Path

# Field numbers of the protocol buffers `Event`, `Summary` and `Summary.Value`.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY = 1, 2, 3, 5
_VALUE = _TAG = 1
_SIMPLE_VALUE = 2
_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5
_CASTAGNOLI, _CHECKSUM_MASK = 0x82F63B78, 0xA282EAD8


class ScalarFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}.step_profiler"

    def append(self, step: int, scalars: dict[str, float]) -> None:
        now = _field(_WALL_TIME, _DOUBLE, struct.pack("<d", time.time()))
        values = (
            _field(_TAG, _BYTES, tag.encode(errors="replace")) + _field(_SIMPLE_VALUE, _FLOAT, struct.pack("<f", value))
            for tag, value in scalars.items()
        )
        summary = b"".join(_field(_VALUE, _BYTES, value) for value in values)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            if file.tell() == 0:
                file.write(_record(now + _field(_FILE_VERSION, _BYTES, b"brain.Event:2")))
            file.write(_record(now + _field(_STEP, _VARINT, _varint(step)) + _field(_SUMMARY, _BYTES, summary)))


def _field(number: int, wire_type: int, data: bytes) -> bytes:
    return _varint(number << 3 | wire_type) + (_varint(len(data)) if wire_type == _BYTES else b"") + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ _CASTAGNOLI * (value & 1)
    return value


_CHECKSUMS = [_checksum_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord files have it."""
    value = 0xFFFFFFFF
    for byte in data:
        value = value >> 8 ^ _CHECKSUMS[(value ^ byte) & 0xFF]
    value ^= 0xFFFFFFFF
    return struct.pack("<I", ((value >> 15 | value << 17) + _CHECKSUM_MASK) & 0xFFFFFFFF)
