"""The TensorBoard plugin, which serves the front end in web/ and answers its requests.

A request names a capture and a rank, and never a path, so it cannot reach files outside the log folder.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import msgspec
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

from profiler.analysis.rank_summary import RankSummary
from profiler.common.errors import ProfilerError, describe
from profiler.report.library import Library, OpenCapture
from profiler.report.page_data import (
    JsonObject,
    capture_overview,
    comparison,
    rank_details,
    run_overview,
    script_for,
    web_file,
)
from profiler.storage import file_systems
from profiler.storage.file_kinds import split_nsight_part
from profiler.trace.table import MAX_TIME_NS

if TYPE_CHECKING:
    from _typeshed.wsgi import WSGIApplication

_MAX_EVENTS_PER_REQUEST = 60_000
_DOWNLOAD_CHUNK_BYTES = 1 << 20
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}

_Handler = Callable[[Request], object]
"""It returns a Response, or else data to be sent as JSON."""


class StepProfilerPlugin(base_plugin.TBPlugin):
    plugin_name = "step_profiler"

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._library = Library(context.logdir or "")

    def is_active(self) -> bool:
        """Always show the tab. TensorBoard asks only once, so a hidden tab would miss a folder's first capture."""
        return True

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="Step profiler", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, WSGIApplication]:
        handlers: dict[str, _Handler] = {
            "/index.js": lambda _: Response(script_for("source_tensorboard"), mimetype="text/javascript"),
            "/style.css": lambda _: Response(web_file("style.css"), mimetype="text/css"),
            "/listing": lambda _: self._library.listing(),
            "/captures": self._serve_captures,
            "/runs": self._serve_runs,
            "/details": self._serve_details,
            "/comparison": self._serve_comparison,
            "/timeline": self._serve_timeline,
            "/trace": self._serve_trace,
        }
        return {route: _as_application(handler) for route, handler in handlers.items()}

    def _serve_captures(self, request: Request) -> list[JsonObject]:
        captures = self._library.captures(request.args["folder"])
        return [capture_overview(capture.summary, capture.exploration) | {"id": capture.id} for capture in captures]

    def _serve_runs(self, _request: Request) -> list[JsonObject]:
        return [run_overview(run) for run in self._library.runs()]

    def _serve_details(self, request: Request) -> JsonObject:
        return rank_details(self._requested_rank(request))

    def _serve_comparison(self, request: Request) -> JsonObject:
        before = self._requested_capture(request, prefix="baseline_")
        after = self._requested_capture(request)
        for capture in (before, after):
            if capture.is_arriving:
                return {"refusal": f"{capture.summary.name}: {capture.summary.verdict}", "warnings": []}
        return comparison(before.summary, after.summary)

    def _serve_timeline(self, request: Request) -> JsonObject | None:
        """Return a window of a rank's timeline, or None if its trace has been deleted."""
        start_ns = _requested_time_ns(request, "from", default=0)
        end_ns = _requested_time_ns(request, "to", default=MAX_TIME_NS)
        capture = self._requested_capture(request)
        rank = self._requested_rank(request)
        shown = capture.exploration.to_show(capture.summary, rank.number)
        timeline = self._library.timeline(rank)
        if not timeline:
            return None
        return timeline.window(start_ns, end_ns, _MAX_EVENTS_PER_REQUEST, shown, request.args.get("query", ""))

    def _serve_trace(self, request: Request) -> Response:
        """Return a rank's trace file as a download."""
        path = split_nsight_part(self._library.trace_of(self._requested_rank(request)))[0]
        safe_name = re.sub(r"[^A-Za-z0-9._-]", "_", os.path.basename(path))
        headers = {"Content-Disposition": f'attachment; filename="{safe_name}"'}
        return Response(_chunks_of(path), mimetype="application/octet-stream", headers=headers)

    def _requested_capture(self, request: Request, prefix: str = "") -> OpenCapture:
        """Find a capture by its id if that is given, since an index moves when another capture is deleted."""
        captures = self._library.captures(request.args[f"{prefix}folder"])
        capture_id = request.args.get(f"{prefix}id")
        if capture_id:
            capture_by_id = {capture.id: capture for capture in captures}
            return capture_by_id[capture_id]
        return captures[int(request.args.get("index", 0))]

    def _requested_rank(self, request: Request) -> RankSummary:
        return self._requested_capture(request).rank(int(request.args["rank"]))


def _requested_time_ns(request: Request, parameter: str, default: int) -> int:
    time_ns = float(request.args.get(parameter, default))
    return int(min(max(time_ns, 0), MAX_TIME_NS))


def _chunks_of(path: str) -> Iterator[bytes]:
    with file_systems.open_bytes(path) as file:
        while chunk := file.read(_DOWNLOAD_CHUNK_BYTES):
            yield chunk


def _as_application(handler: _Handler) -> WSGIApplication:
    """Wrap a handler, so that its data becomes JSON and its errors become HTTP statuses."""

    @Request.application
    def application(request: Request) -> Response:
        try:
            result = handler(request)
            if isinstance(result, Response):
                response = result
            else:
                response = Response(msgspec.json.encode(result), mimetype="application/json")
        except (LookupError, ValueError):
            response = Response("No such capture or rank in this log folder.", 404)
        except (ProfilerError, OSError) as error:
            response = Response(describe(error), 422)
        response.headers.update(_HEADERS)
        return response

    return application
