"""Tell a storage URL from a local path, and keep its credentials out of everything that is stored or shown.

A URL loses its password and its query as it enters the program, in `set_credentials_aside`. Only the call that
opens it gets them back.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

_URL = re.compile(r"[^/]{2,}?://")
# A user with a password. Before an @, Azure has the name of a container. In HTTP it is a token, also without a colon.
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/@?]*:[^@?]*(?:@[^/@?]*)*@|(?:(?<=http://)|(?<=https://))[^/?]*@")
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|ACCESS_KEY|ACCOUNT_KEY|CONNECTION_STRING|_KEY$")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s@]*:[^\s@]*(?=@)|(?<=://)[^/\s]+(?=@)|(?<=\?)\S*=\S*")
# A shorter value of such a variable is not hidden, since it could be any part of a message.
_MIN_SECRET_CHARACTERS = 6

_T = TypeVar("_T")


class _UrlParts(NamedTuple):
    public: str
    """The URL without user, password and query."""
    with_user: str
    """The URL without only its query."""
    query: str
    """The query with its question mark, or ""."""


# The URLs that had credentials, by their public form.
_set_aside: dict[str, _UrlParts] = {}


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def has_credentials(path: str) -> bool:
    """Return whether `path` is a URL with a password, a token or a query."""
    return is_url(path) and _split(path).public != path.rstrip("/")


def set_credentials_aside(path: str) -> str:
    """Return the path as it may be stored and shown, and remember its credentials for `with_credentials`."""
    if not has_credentials(path):
        return path
    parts = _split(path)
    _set_aside[parts.public] = parts
    return parts.public


def with_credentials(path: str) -> str:
    """Return the URL with which to open a path that `set_credentials_aside` returned, or one below it.

    Never store or show the result.
    """
    ancestors = [public for public in list(_set_aside) if f"{path}/".startswith(f"{public}/")]
    if not ancestors:
        return path
    nearest = _set_aside[max(ancestors, key=len)]
    return nearest.with_user + path[len(nearest.public) :] + nearest.query


def carrying_credentials(function: Callable[[str], _T]) -> Callable[[str], _T]:
    """Wrap `function` so that another process that it is sent to can open the same URLs as this one."""
    return functools.partial(_call_with_credentials, dict(_set_aside), function)


def without_secrets(text: str) -> str:
    """Replace the keys, passwords and signed queries in a text. Storage clients quote them in their errors."""
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_CHARACTERS and _SECRET_VARIABLE.search(name.upper()):
            text = text.replace(value, "***")
    for parts in list(_set_aside.values()):
        if parts.query:
            text = text.replace(parts.query, "?***")
    return _SECRET_IN_URL.sub("***", text)


def _call_with_credentials(credentials: dict[str, _UrlParts], function: Callable[[str], _T], path: str) -> _T:
    _set_aside.update(credentials)
    return function(path)


def _split(url: str) -> _UrlParts:
    address, question_mark, parameters = url.partition("?")
    query = question_mark + parameters
    if "=" not in parameters and not re.search("https?://", address):
        # In an object store, a name may hold a question mark.
        address = url
        query = ""
    address = address.rstrip("/")
    return _UrlParts(public=_USER_AND_PASSWORD.sub("", address), with_user=address, query=query)
