"""Read a pickle or a JSON file as plain data. No class or function that it names is ever loaded."""

import io
import json
import pickle
from typing import Any, NoReturn

from profiler.errors import ProfilerError
from profiler.store import archives, places

MOST_BYTES = 2 << 30


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ProfilerError(
            f"It is a pickle that names {module[:80]}.{name[:80]}, and loading that could run code. Only plain data is "
            "read. Give the file as torch wrote it."
        )


def read_plain_data(path: str) -> Any:
    try:
        with places.open_bytes(path) as file:
            compression = archives.compression_of(file)
            source = archives.decompressed(file, compression) if compression else file
            data = bytearray()
            is_too_large = places.file_size(path) > MOST_BYTES
            while not is_too_large and (block := source.read(1 << 24)):
                data += block
                is_too_large = len(data) > MOST_BYTES
        if is_too_large:
            raise ProfilerError(f"It is larger than the limit of {MOST_BYTES >> 30} GiB. Record fewer entries.")
        return _PlainUnpickler(io.BytesIO(data), errors="replace").load() if data[:1] == b"\x80" else json.loads(data)
    except (ProfilerError, FileNotFoundError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ProfilerError(f"It is damaged or cut short ({type(error).__name__}: {error}). Copy it again.") from None
