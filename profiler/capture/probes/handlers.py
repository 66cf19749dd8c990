"""The calls at which Python's servers begin and end a request. None of them has a hook.

Where a library calls something just before and just after the user's handler, those two calls are observed, and not
the one around it. A frame of ours above a work item would keep a failed request's tensors alive with its traceback.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from profiler.capture.probes.probe import Call, Probe, Site, finish_observers


class LibraryProbe(Probe):
    """A probe on a method of a library that the job may never import."""

    def __init__(self, module: str, class_name: str, method: str) -> None:
        super().__init__(lambda: getattr(sys.modules.get(module), class_name, None), method)

    def is_available(self) -> bool:
        """Return whether the job has imported the library, and its release has the method."""
        return inspect.isfunction(getattr(self._find_owner(), self._name, None))


class CoroutineProbe(LibraryProbe):
    """A probe on a coroutine function. Its observers run in the task that awaits the call."""

    def is_available(self) -> bool:
        return inspect.iscoroutinefunction(getattr(self._find_owner(), self._name, None))

    def _make_wrapper(self, owner: Any, site: Site) -> Callable[..., Any]:
        function = site.original

        @functools.wraps(function)
        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            suspended = site.start_observers(Call(args, kwargs))
            try:
                return await function(*args, **kwargs)
            except BaseException as error:
                # The job's traceback is as it would be without this frame.
                if error.__traceback__:
                    error.__traceback__ = error.__traceback__.tb_next
                raise
            finally:
                finish_observers(suspended)

        return wrapper


# A ThreadPoolExecutor calls these on its worker, around each work item. gRPC and gunicorn's threads run on one too.
WORK_ITEM_BEGINS = LibraryProbe("concurrent.futures", "Future", "set_running_or_notify_cancel")
WORK_ITEM_ENDS = (
    LibraryProbe("concurrent.futures", "Future", "set_result"),
    LibraryProbe("concurrent.futures", "Future", "set_exception"),
)

# Workers that users write take their requests from this, and so do anyio's.
QUEUE_GET = LibraryProbe("queue", "Queue", "get")

# A connection that is kept alive waits for its next request inside `handle_one_request`, before it parses that.
HTTP_REQUEST_BEGINS = LibraryProbe("http.server", "BaseHTTPRequestHandler", "parse_request")
HTTP_REQUEST = LibraryProbe("http.server", "BaseHTTPRequestHandler", "handle_one_request")
CONNECTION = LibraryProbe("socketserver", "BaseServer", "finish_request")

EVENT_LOOP_REQUESTS = (
    CoroutineProbe("uvicorn.protocols.http.h11_impl", "RequestResponseCycle", "run_asgi"),
    CoroutineProbe("uvicorn.protocols.http.httptools_impl", "RequestResponseCycle", "run_asgi"),
    CoroutineProbe("uvicorn.protocols.http.zttp_impl", "RequestResponseCycle", "run_asgi"),
    CoroutineProbe("aiohttp.web_protocol", "RequestHandler", "_handle_request"),
    CoroutineProbe("tornado.web", "RequestHandler", "_execute"),
)
