"""`profiler compare`."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer
from typer import Option

from profiler.cli.builtin_profile import tolerating_profile_decorator
from profiler.cli.gate import require_percent
from profiler.cli.run import StepOn
from profiler.cli.shared import Json, print_json, tell
from profiler.errors import ProfilerError, describe, require_linux
from profiler.report.console import strip_control_codes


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
        from profiler.cli import compare_commands
        from profiler.comparison.command_secrets import hide_secrets
        from profiler.comparison.launch import Command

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
        gates = compare_commands.Gates(fail_above, expect_faster, checks_losses=check)
        form = "json" if as_json else "markdown" if markdown else "text"
        keep_in = output if trace else None
        compare_commands.run(jobs, gates, 120 if seconds is None else seconds, seed, keep_in, form, allow_writes)
        return
    if fail_above is not None or expect_faster is not None or markdown or allow_writes:
        raise ProfilerError(
            "--fail-above, --expect-faster, --markdown and --allow-writes are for whole jobs. Give those with "
            "--command."
        )
    from profiler.bench import comparing, conditions, inspecting
    from profiler.bench.models.sweep import file_name

    if not targets or len(targets) < 2:
        raise ProfilerError(
            "Give two or more functions: profiler compare FILE.py:old FILE.py:new. Or give jobs, with --command."
        )
    with tolerating_profile_decorator():
        functions = _load_functions(targets)
    show = tell if as_json else lambda line: print(strip_control_codes(line))
    with conditions.controlled(seed, threads):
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
