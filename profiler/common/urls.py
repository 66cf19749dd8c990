"""Tell a storage URL from a local path, and keep its credentials out of everything that is stored or shown.

A URL loses its password and its query as it enters the program, in `set_credentials_aside`. Only the call that
opens it gets them back.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_URL = re.compile(r"[^/]{2,}?://")
# Before an @, Azure has the name of a container. In HTTP it is a token, also without a colon.
_USER = re.compile(r"(?<=://)[^/@?]*:[^@?]*(?:@[^/@?]*)*@|(?:(?<=http://)|(?<=https://))[^/?]*@")
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|ACCESS_KEY|ACCOUNT_KEY|CONNECTION_STRING|_KEY$")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s@]*:[^\s@]*(?=@)|(?<=://)[^/\s]+(?=@)|(?<=\?)\S*=\S*")
# For each URL without its credentials: the same with its user and password, and its query.
_set_aside: dict[str, tuple[str, str]] = {}


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def has_credentials(path: str) -> bool:
    return is_url(path) and _split(path)[0] != path.rstrip("/")


def set_credentials_aside(path: str) -> str:
    """The path as it may be stored and shown."""
    if not has_credentials(path):
        return path
    plain, with_user, query = _split(path)
    _set_aside[plain] = with_user, query
    return plain


def with_credentials(path: str) -> str:
    """For opening a path that `set_credentials_aside` returned, or one below it. Never store or show the result."""
    above = [plain for plain in list(_set_aside) if f"{path}/".startswith(f"{plain}/")]
    if not above:
        return path
    plain = max(above, key=len)
    with_user, query = _set_aside[plain]
    return with_user + path[len(plain) :] + query


def carrying_credentials(function: Callable[[str], T]) -> Callable[[str], T]:
    """`function` for another process, which can then open the same URLs."""
    return functools.partial(_call_with, dict(_set_aside), function)


def _call_with(credentials: dict[str, tuple[str, str]], function: Callable[[str], T], path: str) -> T:
    _set_aside.update(credentials)
    return function(path)


def without_secrets(text: str) -> str:
    """Storage clients quote keys and signed URLs in their errors."""
    for name, value in os.environ.items():
        if len(value) >= 6 and _SECRET_VARIABLE.search(name.upper()):
            text = text.replace(value, "***")
    for _, query in list(_set_aside.values()):
        text = text.replace(query, "?***") if query else text
    return _SECRET_IN_URL.sub("***", text)


def _split(url: str) -> tuple[str, str, str]:
    with_user, mark, query = url.partition("?")
    if "=" not in query and not re.search("https?://", with_user):
        with_user, mark, query = url, "", ""  # In an object store, a name may hold a question mark.
    with_user = with_user.rstrip("/")
    return _USER.sub("", with_user), with_user, mark + query
