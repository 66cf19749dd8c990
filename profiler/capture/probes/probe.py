"""A wrapper around one function of torch. It is there for as long as it has subscribers."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from profiler.capture.process.exit_and_fork import forget_in_child
from profiler.capture.process.patch import Undo, patch

Subscriber = Callable[..., Any]
"""Called as `subscriber(function, *args, **kwargs)`. It calls the function, and returns what that returns."""


class Site:
    """What one wrapper calls. Another tool that has wrapped ours may keep it alive after we are done."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = self.call = original
        self.wrapper: Any = None
        self.put_back: Undo = lambda: None

    def retire(self) -> None:
        """Below another tool's wrapper, ours only passes calls on, and goes when that tool has put it back on top."""
        self.call = self._leave
        self.put_back()

    def _leave(self, *args: Any, **kwargs: Any) -> Any:
        self.put_back()
        return self.original(*args, **kwargs)


def _wrap(site: Site) -> Any:
    @functools.wraps(site.original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return site.call(*args, **kwargs)

    return wrapper


class Probe:
    def __init__(self, find_owner: Callable[[], Any], name: str, wrap: Callable[[Site], Any] = _wrap) -> None:
        """The owner, a class or a module, is only looked for at the first subscription."""
        self._find_owner, self._name, self._wrap = find_owner, name, wrap
        self._subscribers: dict[object, Subscriber] = {}
        self._site: Site | None = None

    def subscribe(self, subscriber: Subscriber) -> Undo:
        key = object()
        with _lock:
            self._subscribers[key] = subscriber
            self._install()
            self._connect()
        return lambda: self._unsubscribe(key)

    def _unsubscribe(self, key: object) -> None:
        with _lock:
            if self._subscribers.pop(key, None):
                self._connect()

    def _install(self) -> None:
        """Unless ours is on top. Otherwise it may be gone, so a new one takes over."""
        owner, site = self._find_owner(), self._site
        if site is None or vars(owner).get(self._name) is not site.wrapper:
            if site:
                site.retire()
            site = self._site = Site(getattr(owner, self._name))
            site.wrapper = self._wrap(site)
            site.put_back = patch(owner, self._name, site.wrapper)

    def _connect(self) -> None:
        if site := self._site:
            call = site.original
            for subscriber in dict.fromkeys(self._subscribers.values()):
                call = functools.partial(subscriber, call)
            site.call = call
            if not self._subscribers:
                site.retire()


_lock = threading.RLock()


def _renew_lock() -> None:
    """A fork may have copied it while another thread held it."""
    global _lock
    _lock = threading.RLock()


forget_in_child(_renew_lock)
