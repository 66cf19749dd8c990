"""Look inside one function: with cProfile, with line_profiler, or with our Profiler."""

import cProfile
import functools
import inspect
import io
import pstats
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler.capture.profiler import Profiler
from profiler.errors import import_extra

_SECONDS = 0.2
_ROWS = 15
_TRACED_CALLS = 3


def call_profile(function: Callable[[], object]) -> str:
    with cProfile.Profile() as recorder:
        _call_for_a_while(function)
    text = io.StringIO()
    pstats.Stats(recorder, stream=text).strip_dirs().sort_stats("cumulative").print_stats(_ROWS)
    return text.getvalue()


def line_profile(function: Callable[[], object]) -> str:
    """Covers the function, and those of its own file that it calls."""
    recorder = import_extra("line_profiler", "lines").LineProfiler()
    inner: Any = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    for candidate in {inner, *filter(inspect.isfunction, getattr(inner, "__globals__", {}).values())}:
        if inspect.isfunction(candidate) and candidate.__module__ == inner.__module__:
            recorder.add_function(candidate)
    with recorder:
        _call_for_a_while(function)
    text = io.StringIO()
    recorder.print_stats(text, output_unit=1e-6, stripzeros=True)
    return text.getvalue()


def trace_calls(function: Callable[[], object], folder: Path) -> str:
    """Returns the path of a trace in which each call is a step."""
    window = {"save_path": str(folder), "start_step": 1, "end_step": 1 + _TRACED_CALLS}
    with Profiler({"strict": True, "static_param": window}) as prof:
        for _ in range(1 + _TRACED_CALLS):
            function()
            prof.step()
    return prof.captures[0].paths[0]


def _call_for_a_while(function: Callable[[], object]) -> None:
    deadline = time.perf_counter() + _SECONDS
    function()
    while time.perf_counter() < deadline:
        function()
