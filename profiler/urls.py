"""Tell a storage URL from a local path, and keep its credentials out of messages."""

import os
import re

_CREDENTIALS = re.compile(r"://[^/@]*:[^@]*@|\?.*=")
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|ACCESS_KEY|ACCOUNT_KEY|CONNECTION_STRING|_KEY$")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s@]*:[^\s@]*(?=@)|(?<=\?)\S*=\S*")


def is_url(path: str) -> bool:
    if "://" not in path:
        return False  # Local paths do not pay for importing fsspec.
    from fsspec.core import split_protocol

    return split_protocol(path)[0] is not None


def has_credentials(path: str) -> bool:
    return is_url(path) and _CREDENTIALS.search(path) is not None


def without_secrets(text: str) -> str:
    """Storage clients quote keys and signed URLs in their errors."""
    for name, value in os.environ.items():
        if len(value) >= 6 and _SECRET_VARIABLE.search(name.upper()):
            text = text.replace(value, "***")
    return _SECRET_IN_URL.sub("***", text)
