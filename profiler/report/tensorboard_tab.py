"""The TensorBoard plugin. Requests name a capture and a rank, never a path."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

from profiler.analysis.rank_summary import RankSummary
from profiler.common.errors import ProfilerError, describe
from profiler.report.library import Library, OpenCapture
from profiler.report.page_data import capture_overview, comparison, rank_details, run_overview, script_for, web_file
from profiler.storage import file_systems
from profiler.storage.file_kinds import split_nsight_part
from profiler.trace.table import MAX_TIME_NS

EVENTS_PER_REQUEST = 60_000
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class StepProfilerPlugin(base_plugin.TBPlugin):
    plugin_name = "step_profiler"

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._library = Library(context.logdir or "")

    def is_active(self) -> bool:
        """TensorBoard does not ask again, so a tab that was hidden for an empty folder would miss its first capture."""
        return True

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="Step profiler", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        library = self._library
        routes: dict[str, Callable[[Request], Any]] = {
            "/index.js": lambda _: Response(script_for("source_tensorboard"), mimetype="text/javascript"),
            "/style.css": lambda _: Response(web_file("style.css"), mimetype="text/css"),
            "/listing": lambda _: library.listing(),
            "/captures": lambda request: [
                capture_overview(one.summary, one.exploration) | {"id": one.id}
                for one in library.captures(request.args["folder"])
            ],
            "/runs": lambda _: [run_overview(run) for run in library.runs()],
            "/details": lambda request: rank_details(self._rank(request)),
            "/comparison": self._comparison,
            "/timeline": self._timeline,
            "/trace": self._trace,
        }
        return {route: _application(answer) for route, answer in routes.items()}

    def _capture(self, request: Request, prefix: str = "") -> OpenCapture:
        """By its id if that is given, since an index moves when another capture is deleted."""
        captures, wanted = self._library.captures(request.args[f"{prefix}folder"]), request.args.get(f"{prefix}id")
        return {one.id: one for one in captures}[wanted] if wanted else captures[int(request.args.get("index", 0))]

    def _comparison(self, request: Request) -> dict[str, Any]:
        before, after = self._capture(request, "baseline_"), self._capture(request)
        if arriving := next((one for one in (before, after) if one.is_arriving), None):
            return {"refusal": f"{arriving.summary.name}: {arriving.summary.verdict}", "warnings": []}
        return comparison(before.summary, after.summary)

    def _rank(self, request: Request) -> RankSummary:
        return self._capture(request).rank(int(request.args["rank"]))

    def _timeline(self, request: Request) -> dict[str, Any] | None:
        start, end = (
            int(min(max(float(request.args.get(key, default)), 0), MAX_TIME_NS))
            for key, default in (("from", 0), ("to", MAX_TIME_NS))
        )
        capture, rank = self._capture(request), self._rank(request)
        shown, timeline = capture.exploration.to_show(capture.summary, rank.number), self._library.timeline(rank)
        return (
            timeline.window(start, end, EVENTS_PER_REQUEST, shown, request.args.get("query", "")) if timeline else None
        )

    def _trace(self, request: Request) -> Response:
        trace = split_nsight_part(self._library.trace_of(self._rank(request)))[0]

        def chunks() -> Iterator[bytes]:
            with file_systems.open_bytes(trace) as file:
                yield from iter(lambda: file.read(1 << 20), b"")

        name = re.sub(r"[^A-Za-z0-9._-]", "_", os.path.basename(trace))
        return Response(
            chunks(),
            mimetype="application/octet-stream",
            headers={"Content-Disposition": f'attachment; filename="{name}"'},
        )


def _application(answer: Callable[[Request], Any]) -> Any:
    @Request.application
    def application(request: Request) -> Response:
        try:
            result = answer(request)
            response = (
                result
                if isinstance(result, Response)
                else Response(msgspec.json.encode(result), mimetype="application/json")
            )
        except (LookupError, ValueError):
            response = Response("No such capture or rank in this log folder.", 404)
        except (ProfilerError, OSError) as error:
            response = Response(describe(error), 422)
        response.headers.update(_HEADERS)
        return response

    return application
