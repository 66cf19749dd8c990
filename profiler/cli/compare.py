"""
`profiler compare`.

Give `profiler compare` a built-in `profile` while it imports the user's files.

`profiler compare --command`.
"""

import builtins
import contextlib
import functools
import importlib.util
import inspect
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer
from typer import Option

from profiler.bench.jobs import compare as rendering
from profiler.bench.jobs.compare import JobResult, compare_jobs, is_clear
from profiler.bench.jobs.launch import Command, CommandFailedError
from profiler.bench.jobs.user_files import UserFiles
from profiler.cli.run import StepOn
from profiler.cli.shared import Gate, Json, leave, print_json, require_percent, tell
from profiler.common.errors import ProfilerError, describe, require_linux
from profiler.report.console import new_console, strip_control_codes


@dataclass(frozen=True)
class Gates:
    fail_above: float | None
    expect_faster: float | None
    checks_losses: bool

    @property
    def is_any_set(self) -> bool:
        return self.fail_above is not None or self.expect_faster is not None

    def is_decided(self, result: JobResult) -> bool:
        return self.judge(result)[0] != Gate.CANNOT_TELL if self.is_any_set else is_clear(result)

    def judge(self, result: JobResult) -> tuple[Gate, str]:
        """A step that is short enough for --expect-faster is short enough for --fail-above."""
        if self.expect_faster is None:
            gate, limit = f"--fail-above {self.fail_above:g}", 1 + (self.fail_above or 0) / 100
        else:
            gate, limit = f"--expect-faster {self.expect_faster:g}", 1 - self.expect_faster / 100
            if self.checks_losses and result.losses and result.losses.verdict == "differ":
                return Gate.FAILS, f"{gate} fails: the losses of `{result.name}` differ. To allow that, add --no-check."
        change = f"the step of `{result.name}` changes by {rendering.change_of(result)}"
        if result.low > limit:
            return Gate.FAILS, f"{gate} fails: {change}."
        if result.high > limit:
            return Gate.CANNOT_TELL, f"{gate} cannot tell: {change}. Give more --seconds."
        is_unchecked = self.expect_faster is not None and result.losses and result.losses.verdict != "agree"
        return Gate.PASSES, f"{gate} passes: {change}." + " Its losses were not seen to agree." * bool(is_unchecked)


def run(
    commands: list[Command],
    gates: Gates,
    seconds: float,
    seed: int,
    keep_in: Path | None,
    form: str,
    allows_writes: bool,
) -> None:
    """`form` is `text`, `json` or `markdown`."""
    for command in commands:
        if re.search(r"(?<![\w$])PYTHONPATH=(?!\S*\$\{?PYTHONPATH)", command.text):
            raise ProfilerError(
                f"`{command.name}` replaces PYTHONPATH, through which the comparison reaches the job. Add to it "
                "instead, as in PYTHONPATH=src:$PYTHONPATH"
            )
    if allows_writes:
        writes = "Whatever they write, such as checkpoints, is written."
    else:
        writes = "Files that they change are put back afterwards, and trackers such as W&B are offline."
    tell(f"These commands really run, several times each, until they end or are killed. {writes}")
    with _ending_by_exception(), contextlib.ExitStack() as stack:
        files = None if allows_writes else UserFiles()
        if files:
            stack.callback(files.close, tell)
        temporary = stack.enter_context(tempfile.TemporaryDirectory(prefix="compare-"))
        try:
            captures_folder = str(keep_in or temporary)
            comparison = compare_jobs(commands, seconds, seed, files, captures_folder, gates.is_decided, tell)
        except CommandFailedError as error:
            for line in ["The end of its output:", *(f"  {line}" for line in error.output)] * bool(error.output):
                tell(line)
            raise ProfilerError(str(error)) from None
    for warning in comparison.warnings:
        tell(f"warning: {warning}")
    if form == "json":
        print_json(comparison)
    elif form == "markdown":
        print(rendering.markdown(comparison))
    else:
        rendering.render(comparison, new_console())
    if gates.is_any_set:
        outcomes = [gates.judge(result) for result in list(comparison.results.values())[1:]]
        leave(*min(outcomes, key=lambda one: (Gate.FAILS, Gate.CANNOT_TELL, Gate.PASSES).index(one[0])))


@contextlib.contextmanager
def _ending_by_exception() -> Iterator[None]:
    """So that the jobs are ended first. A second signal must not cut that short."""

    def end(number: int, _frame: object) -> None:
        for one in before:
            signal.signal(one, signal.SIG_IGN)
        sys.exit(128 + number)

    numbers = [one for one in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(one) != signal.SIG_IGN]
    before = {number: signal.signal(number, end) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def tolerating_profile_decorator() -> Iterator[None]:
    """Files written for kernprof use `@profile` without importing it."""
    is_ours = not hasattr(builtins, "profile")
    if is_ours:
        vars(builtins)["profile"] = lambda function: function
    try:
        yield
    finally:
        if is_ours:
            del vars(builtins)["profile"]


def command(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE.py:FUNCTION]...", help="Two or more functions of no arguments. The first is the baseline."
        ),
    ] = None,
    commands: Annotated[
        list[str] | None,
        Option(
            "--command",
            metavar="COMMAND",
            help="A whole job, as a shell command. Give two or more. They really run, several times each, and are "
            "ended early if they are long. Files that they change are put back afterwards.",
        ),
    ] = None,
    fail_above: Annotated[
        float | None,
        Option(
            metavar="PERCENT", help="For jobs: exit with 1 if one is slower by more, and with 3 if that is unclear."
        ),
    ] = None,
    expect_faster: Annotated[
        float | None, Option(metavar="PERCENT", help="For jobs: the same, unless each one's step is this much shorter.")
    ] = None,
    step_on: Annotated[StepOn, Option(help="For jobs: as in `profiler run`.")] = StepOn.optimizer,
    only: Annotated[str | None, Option(metavar="CLASS|N", help="For jobs: as in `profiler run`.")] = None,
    step_timeout: Annotated[float, Option(min=0, help="For jobs: the seconds to wait for a step.")] = 600.0,
    allow_writes: Annotated[
        bool,
        Option(
            "--allow-writes", help="For jobs: do not put changed files back, and leave trackers such as W&B online."
        ),
    ] = False,
    markdown: Annotated[bool, Option("--markdown", help="For jobs: print a table for a pull request.")] = False,
    time: Annotated[bool, Option("--time", "-t", help="Time them. This is the default.")] = False,
    cprofile: Annotated[bool, Option("--cprofile", "-c", help="Run each under cProfile.")] = False,
    lines: Annotated[bool, Option("--lines", "-l", help="Run each under line_profiler.")] = False,
    trace: Annotated[bool, Option("--trace", help="Capture a trace of each. For jobs, keep the captures.")] = False,
    output: Annotated[Path, Option("--output", "-o", help="The folder for --trace.")] = Path("profiling"),
    seconds: Annotated[
        float | None, Option(min=0, help="How long to time each function (1), or all jobs together (120).")
    ] = None,
    check: Annotated[bool, Option(help="First check that the results are equal.")] = True,
    rtol: Annotated[float, Option(min=0, help="Relative tolerance of that check.")] = 1e-4,
    atol: Annotated[float, Option(min=0, help="Absolute tolerance of that check.")] = 1e-6,
    threads: Annotated[int | None, Option(min=1, help="Torch's thread count.")] = None,
    seed: Annotated[int, Option(min=0, help="Set before each function's checked call.")] = 0,
    as_json: Json = False,
) -> None:
    """Say which of several functions, or of several whole jobs, is faster, and whether they compute the same."""
    require_percent("--fail-above", fail_above)
    require_percent("--expect-faster", expect_faster)
    if commands:
        require_linux()
        from profiler.bench.jobs.launch import Command, hide_secrets

        if len(commands) < 2 or targets or not all(map(str.strip, commands)):
            raise ProfilerError(
                'Give two or more jobs and no function: --command "python a.py" --command "python b.py"'
            )
        if cprofile or lines or threads or (as_json and markdown):
            raise ProfilerError(
                "-c, -l and --threads are for functions, and --json excludes --markdown. Leave one out."
            )
        shown = [hide_secrets(text, text) for text in commands]
        names = [f"{text} ({at + 1})" if text in shown[:at] else text for at, text in enumerate(shown)]
        on_forward = step_on is StepOn.forward
        jobs = [Command(name, text, on_forward, only, step_timeout) for name, text in zip(names, commands, strict=True)]
        gates = Gates(fail_above, expect_faster, checks_losses=check)
        form = "json" if as_json else "markdown" if markdown else "text"
        keep_in = output if trace else None
        run(jobs, gates, 120 if seconds is None else seconds, seed, keep_in, form, allow_writes)
        return
    if fail_above is not None or expect_faster is not None or markdown or allow_writes:
        raise ProfilerError(
            "--fail-above, --expect-faster, --markdown and --allow-writes are for whole jobs. Give those with "
            "--command."
        )
    from profiler.bench import comparing, inspecting, measuring
    from profiler.bench.models.sweep import file_name

    if not targets or len(targets) < 2:
        raise ProfilerError(
            "Give two or more functions: profiler compare FILE.py:old FILE.py:new. Or give jobs, with --command."
        )
    with tolerating_profile_decorator():
        functions = _load_functions(targets)
    show = tell if as_json else lambda line: print(strip_control_codes(line))
    with measuring.controlled(seed, threads):
        if check:
            comparing.require_equal_results(functions, rtol, atol, seed)
            tell("The results are equal.")
        if time or as_json or not (cprofile or lines or trace):
            comparison = comparing.compare(functions, seconds=1 if seconds is None else seconds, check=False, seed=seed)
            print_json(comparison) if as_json else list(map(show, str(comparison).splitlines()))
        for name, function in functions.items():
            for is_wanted, look in ((cprofile, inspecting.call_profile), (lines, inspecting.line_profile)):
                for line in f"\n== {name} ==\n{look(function).strip()}".splitlines() if is_wanted else ():
                    show(line)
            if trace:
                show(f"{name}: {inspecting.trace_calls(function, output / file_name(name))}")


def _load_functions(targets: list[str]) -> dict[str, Callable[[], object]]:
    load_file = functools.cache(functools.partial(_load_file, earlier=[]))
    names = [target.rpartition(":")[2] for target in targets]
    functions: dict[str, Callable[[], object]] = {}
    for target, name in zip(targets, names, strict=True):
        path = Path(target.rpartition(":")[0])
        if not path.is_file():
            raise ProfilerError(
                f"{target!r} does not name a file and a function. Write it like examples/flatten.py:with_cat"
            )
        function = getattr(load_file(path.resolve()), name, None)
        if not callable(function):
            raise ProfilerError(f"{path} has no function {name!r}. Check the name.")
        if inspect.isfunction(function) and any(
            item.default is item.empty and item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
            for item in inspect.signature(function).parameters.values()
        ):
            raise ProfilerError(
                f"{target} needs arguments. Give them defaults, or wrap it in a function that takes none."
            )
        label = name if names.count(name) == 1 else target
        functions[f"{label} ({len(functions) + 1})" if label in functions else label] = function
    return functions


def _load_file(path: Path, earlier: list[Path]) -> ModuleType:
    """`earlier` are the folders of the files before. Two checkouts have modules of the same names."""
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        origin = str(vars(module).get("__file__")) if isinstance(module, ModuleType) else ""
        has_own = (path.parent / top).is_dir() or (path.parent / f"{top}.py").is_file()
        if has_own and any(
            origin.startswith((f"{folder / top}.py", f"{folder / top}/")) for folder in earlier if folder != path.parent
        ):
            del sys.modules[name]
    earlier.append(path.parent)
    name = f"compared_{len(earlier)}_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ProfilerError(f"{path} is not a Python file. Give one that ends in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ProfilerError(f"Importing {path} failed with {describe(error)}") from None
    return module
