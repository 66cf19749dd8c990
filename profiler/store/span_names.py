"""Torch turns a non-ASCII name into `unknown` and mangles quotes, so such names travel as hex."""

import json
import re

PREFIX = "span-utf8:"
_SAFE = re.compile(r"[ !#-\[\]-~]+")
_ENCODED = re.compile(b'"' + PREFIX.encode() + b'((?:[0-9a-f]{2})*)"')


def encode_name(name: str) -> str:
    if _SAFE.fullmatch(name) and not name.startswith(PREFIX):
        return name
    return PREFIX + name.encode(errors="replace").hex()


def decode_names(text: bytes) -> tuple[bytes, int]:
    """Restore every encoded name in a piece of JSON, and count them."""

    def restore(found: re.Match[bytes]) -> bytes:
        return json.dumps(bytes.fromhex(found[1].decode()).decode(errors="replace"), ensure_ascii=False).encode()

    return _ENCODED.subn(restore, text)
