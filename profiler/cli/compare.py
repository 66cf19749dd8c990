"""`profiler compare`: say which of several functions, or with `--command` of several whole jobs, is faster.

This file checks the options, loads the user's functions and prints the result. `profiler.bench` does the measuring. It
is slow to import, and its part for jobs needs Linux, so it is imported only when the command runs.
"""

import builtins
import contextlib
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
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from profiler.cli.shared import Gate, Json, StepOn, exit_with, print_json, print_stderr, require_percent, warn
from profiler.common.errors import ProfilerError, describe, require_linux

if TYPE_CHECKING:
    from profiler.bench.jobs.compare import JobComparison, JobResult
    from profiler.bench.jobs.launch import Command

# The defaults of --seconds.
_SECONDS_FOR_EACH_FUNCTION = 1
_SECONDS_FOR_ALL_JOBS = 120
# Of several jobs' outcomes, the one that comes first here gives the exit status.
_WORST_GATE_FIRST = (Gate.FAILS, Gate.CANNOT_TELL, Gate.PASSES)
_REPLACES_PYTHONPATH = re.compile(r"(?<![\w$])PYTHONPATH=(?!\S*\$\{?PYTHONPATH)")

_OutputFormat = Literal["text", "json", "markdown"]
_Function = Callable[[], object]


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
    step_on: Annotated[StepOn, Option(help="For jobs: as in `profiler run`.")] = StepOn.auto,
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
    gates = Gates(fail_above, expect_faster, checks_losses=check)

    if commands:
        require_linux()
        if len(commands) < 2 or targets or not all(text.strip() for text in commands):
            raise ProfilerError(
                'Give two or more jobs and no function: --command "python a.py" --command "python b.py"'
            )
        if cprofile or lines or threads or (as_json and markdown):
            raise ProfilerError(
                "-c, -l and --threads are for functions, and --json excludes --markdown. Leave one out."
            )
        comparison = _run_jobs(
            _make_jobs(commands, step_on, only, step_timeout),
            gates,
            seconds=_SECONDS_FOR_ALL_JOBS if seconds is None else seconds,
            seed=seed,
            captures_folder=output if trace else None,
            allows_writes=allow_writes,
        )
        _print_job_comparison(comparison, _output_format(as_json, markdown))
        if gates.is_any_set:
            status, reason = gates.judge_all(comparison)
            exit_with(status, reason)
        return

    if gates.is_any_set or markdown or allow_writes:
        raise ProfilerError(
            "--fail-above, --expect-faster, --markdown and --allow-writes are for whole jobs. Give those with "
            "--command."
        )
    options = _FunctionOptions(
        checks_results=check,
        rtol=rtol,
        atol=atol,
        seed=seed,
        threads=threads,
        measures_time=time or as_json or not (cprofile or lines or trace),
        seconds=_SECONDS_FOR_EACH_FUNCTION if seconds is None else seconds,
        profiles_calls=cprofile,
        profiles_lines=lines,
        trace_folder=output if trace else None,
        as_json=as_json,
    )
    _compare_functions(targets or [], options)


@dataclass(frozen=True)
class Gates:
    """The limits in percent, from --fail-above and --expect-faster, that decide the exit status for jobs."""

    fail_above: float | None
    expect_faster: float | None
    checks_losses: bool

    @property
    def is_any_set(self) -> bool:
        return self.fail_above is not None or self.expect_faster is not None

    def is_decided(self, result: "JobResult") -> bool:
        """Return whether this job needs no more launches."""
        from profiler.bench.jobs.compare import is_clear

        if not self.is_any_set:
            return is_clear(result)
        status, _ = self.judge(result)
        return status != Gate.CANNOT_TELL

    def judge(self, result: "JobResult") -> tuple[Gate, str]:
        """Return the exit status for one job, and the sentence that gives the reason."""
        from profiler.bench.jobs.compare import format_change

        # A step that is short enough for --expect-faster is short enough for --fail-above, so only one is judged.
        if self.expect_faster is None:
            option = f"--fail-above {self.fail_above:g}"
            max_ratio = 1 + (self.fail_above or 0) / 100
            losses = None
        else:
            option = f"--expect-faster {self.expect_faster:g}"
            max_ratio = 1 - self.expect_faster / 100
            losses = result.losses
        if self.checks_losses and losses and losses.verdict == "differ":
            return Gate.FAILS, f"{option} fails: the losses of `{result.name}` differ. To allow that, add --no-check."
        change = f"the step of `{result.name}` changes by {format_change(result)}"
        if result.low > max_ratio:
            return Gate.FAILS, f"{option} fails: {change}."
        if result.high > max_ratio:
            return Gate.CANNOT_TELL, f"{option} cannot tell: {change}. Give more --seconds."
        reason = f"{option} passes: {change}."
        if losses and losses.verdict != "agree":
            reason += " Its losses were not seen to agree."
        return Gate.PASSES, reason

    def judge_all(self, comparison: "JobComparison") -> tuple[Gate, str]:
        """Return the worst of what `judge` says of the jobs after the baseline."""
        _baseline, *results = comparison.results.values()
        outcomes = [self.judge(result) for result in results]
        return min(outcomes, key=lambda outcome: _WORST_GATE_FIRST.index(outcome[0]))


@contextlib.contextmanager
def tolerating_profile_decorator() -> Iterator[None]:
    """Provide a built-in `profile` that does nothing. Files written for kernprof use `@profile` without an import."""
    was_missing = not hasattr(builtins, "profile")
    if was_missing:
        vars(builtins)["profile"] = lambda function: function
    try:
        yield
    finally:
        if was_missing:
            del vars(builtins)["profile"]


def _make_jobs(commands: list[str], step_on: StepOn, only: str | None, step_timeout: float) -> list["Command"]:
    """Return a job for each shell command, named by its text without secrets. A repeated name gets a number."""
    from profiler.bench.jobs.launch import Command, hide_secrets

    public_texts = [hide_secrets(text, text) for text in commands]
    jobs = []
    for index, text in enumerate(commands):
        name = public_texts[index]
        if name in public_texts[:index]:
            name = f"{name} ({index + 1})"
        if _REPLACES_PYTHONPATH.search(text):
            raise ProfilerError(
                f"`{name}` replaces PYTHONPATH, through which the comparison reaches the job. Add to it "
                "instead, as in PYTHONPATH=src:$PYTHONPATH"
            )
        jobs.append(Command(name, text, step_on.value, only, step_timeout))
    return jobs


def _run_jobs(
    jobs: list["Command"], gates: Gates, seconds: float, seed: int, captures_folder: Path | None, allows_writes: bool
) -> "JobComparison":
    """Launch the jobs and compare them. Without a `captures_folder`, their captures are not kept."""
    from profiler.bench.jobs.compare import compare_jobs
    from profiler.bench.jobs.launch import CommandFailedError
    from profiler.bench.jobs.user_files import UserFiles

    if allows_writes:
        about_writes = "Whatever they write, such as checkpoints, is written."
    else:
        about_writes = "Files that they change are put back afterwards, and trackers such as W&B are offline."
    print_stderr(f"These commands really run, several times each, until they end or are killed. {about_writes}")
    with _raising_on_signals(), contextlib.ExitStack() as cleanup:
        user_files = None
        if not allows_writes:
            user_files = UserFiles()
            cleanup.callback(user_files.close, print_stderr)
        temporary_folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="compare-"))
        folder = str(captures_folder or temporary_folder)
        try:
            return compare_jobs(jobs, seconds, seed, user_files, folder, gates.is_decided, print_stderr)
        except CommandFailedError as error:
            if error.output:
                print_stderr("The end of its output:")
                for line in error.output:
                    print_stderr(f"  {line}")
            raise ProfilerError(str(error)) from None


@contextlib.contextmanager
def _raising_on_signals() -> Iterator[None]:
    """Turn the signals that would end this process into SystemExit, so that the jobs are ended first."""
    previous_handlers: dict[int, Any] = {}

    def exit_on_signal(signal_number: int, _frame: object) -> None:
        # A second signal must not cut the ending of the jobs short.
        for handled_number in previous_handlers:
            signal.signal(handled_number, signal.SIG_IGN)
        sys.exit(128 + signal_number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            previous_handlers[number] = signal.signal(number, exit_on_signal)
    try:
        yield
    finally:
        for handled_number, handler in previous_handlers.items():
            signal.signal(handled_number, handler)


def _output_format(as_json: bool, markdown: bool) -> _OutputFormat:
    if as_json:
        return "json"
    return "markdown" if markdown else "text"


def _print_job_comparison(comparison: "JobComparison", output_format: _OutputFormat) -> None:
    from profiler.bench.jobs.compare import markdown, render
    from profiler.report.console import new_console

    for warning in comparison.warnings:
        warn(warning)
    if output_format == "json":
        print_json(comparison)
    elif output_format == "markdown":
        print(markdown(comparison))
    else:
        render(comparison, new_console())


@dataclass(frozen=True, kw_only=True)
class _FunctionOptions:
    """What the command line asks to be done with the functions."""

    checks_results: bool
    rtol: float
    atol: float
    seed: int
    threads: int | None
    measures_time: bool
    seconds: float
    profiles_calls: bool
    profiles_lines: bool
    trace_folder: Path | None
    as_json: bool


def _compare_functions(targets: list[str], options: _FunctionOptions) -> None:
    from profiler.bench import comparing, inspecting, measuring
    from profiler.bench.models.sweep import safe_file_name
    from profiler.report.console import strip_control_codes

    def print_line(line: str) -> None:
        # With --json, standard output holds nothing but the JSON.
        if options.as_json:
            print_stderr(line)
        else:
            print(strip_control_codes(line))

    def print_profile(name: str, profile: str) -> None:
        for line in f"\n== {name} ==\n{profile.strip()}".splitlines():
            print_line(line)

    if len(targets) < 2:
        raise ProfilerError(
            "Give two or more functions: profiler compare FILE.py:old FILE.py:new. Or give jobs, with --command."
        )
    with tolerating_profile_decorator():
        functions = _load_functions(targets)
    with measuring.fixed_seed_and_threads(options.seed, options.threads):
        if options.checks_results:
            comparing.require_equal_results(functions, options.rtol, options.atol, options.seed)
            print_stderr("The results are equal.")
        if options.measures_time:
            comparison = comparing.compare(functions, seconds=options.seconds, check=False, seed=options.seed)
            if options.as_json:
                print_json(comparison)
            else:
                for line in str(comparison).splitlines():
                    print_line(line)
        for name, function in functions.items():
            if options.profiles_calls:
                print_profile(name, inspecting.run_under_cprofile(function))
            if options.profiles_lines:
                print_profile(name, inspecting.run_under_line_profiler(function))
            if options.trace_folder is not None:
                trace = inspecting.trace_calls(function, options.trace_folder / safe_file_name(name))
                print_line(f"{name}: {trace}")


def _load_functions(targets: list[str]) -> dict[str, _Function]:
    """Import each `FILE.py:FUNCTION`, and return the functions by labels that tell them apart."""
    importer = _FileImporter()
    names = [target.rpartition(":")[2] for target in targets]
    functions: dict[str, _Function] = {}
    for target, name in zip(targets, names, strict=True):
        label = name if names.count(name) == 1 else target
        if label in functions:
            label = f"{label} ({len(functions) + 1})"
        functions[label] = _load_function(target, importer)
    return functions


def _load_function(target: str, importer: "_FileImporter") -> _Function:
    file, _, name = target.rpartition(":")
    path = Path(file)
    if not path.is_file():
        raise ProfilerError(
            f"{target!r} does not name a file and a function. Write it like examples/flatten.py:with_cat"
        )
    function = getattr(importer.load(path.resolve()), name, None)
    if not callable(function):
        raise ProfilerError(f"{path} has no function {name!r}. Check the name.")
    if inspect.isfunction(function) and _needs_arguments(function):
        raise ProfilerError(f"{target} needs arguments. Give them defaults, or wrap it in a function that takes none.")
    return function


def _needs_arguments(function: Callable[..., object]) -> bool:
    for parameter in inspect.signature(function).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic:
            return True
    return False


class _FileImporter:
    """Imports the user's files, each once, and each with the modules of its own folder."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def load(self, path: Path) -> ModuleType:
        if path not in self._modules:
            self._forget_namesakes(path.parent)
            self._modules[path] = self._import(path)
        return self._modules[path]

    def _forget_namesakes(self, folder: Path) -> None:
        """Drop each module that came from an earlier file's folder, if `folder` has its own of that name.

        Two checkouts of a project have modules of the same names.
        """
        other_folders = [path.parent for path in self._modules if path.parent != folder]
        for name, module in list(sys.modules.items()):
            package = name.partition(".")[0]
            has_namesake = (folder / package).is_dir() or (folder / f"{package}.py").is_file()
            if not has_namesake or not isinstance(module, ModuleType):
                continue
            origin = str(vars(module).get("__file__"))
            if any(origin.startswith((f"{other / package}.py", f"{other / package}/")) for other in other_folders):
                del sys.modules[name]

    def _import(self, path: Path) -> ModuleType:
        name = f"compared_{len(self._modules) + 1}_{path.stem}"
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ProfilerError(f"{path} is not a Python file. Give one that ends in .py")
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        sys.path.insert(0, str(path.parent))
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            raise ProfilerError(f"Importing {path} failed with {describe(error)}") from None
        return module
