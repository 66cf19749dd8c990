"""Builds the command line, and turns every user's error into one message and exit status 2."""

import importlib
import io
import sys
from collections.abc import Callable

import typer

from profiler import __version__
from profiler.common.errors import ProfilerError
from profiler.common.urls import set_credentials_aside, without_secrets

COMMANDS = (
    "demo",
    "check",
    "doctor",
    "analyse",
    "diff",
    "merge",
    "report",
    "view",
    "trigger",
    "status",
    "recover",
    "run",
    "bench",
    "compare",
)
ALIASES = {"analyze": "analyse"}
_TAKE_URLS = ("analyse", "analyze", "diff", "merge", "report", "view", "recover")


def build_app(first_argument: str) -> typer.Typer:
    """Only the command that was asked for is imported, which is much of a short command's time."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    @app.callback(invoke_without_command=True)
    def root(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
        """Why is my step slow, and which rank is to blame?"""
        if version:
            print(f"step-profiler {__version__}")

    for name in [first_argument] if first_argument in (*COMMANDS, *ALIASES) else COMMANDS:
        module = importlib.import_module(f"profiler.cli.{ALIASES.get(name, name)}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    afterwards: list[Callable[[], None]] = []
    try:
        _dispatch(arguments[0] if arguments else "", arguments, afterwards)
    except (ProfilerError, OSError) as error:
        from profiler.report.console import strip_control_codes

        print(f"error: {strip_control_codes(without_secrets(str(error)))}", file=sys.stderr)
        sys.exit(2)
    except SystemExit as ending:
        if ending.code or not afterwards:
            raise
    # A user's script runs outside our handlers and typer's, so that its errors and exit status stay its own.
    for action in afterwards:
        action()


def _dispatch(name: str, arguments: list[str], afterwards: list[Callable[[], None]]) -> None:
    for stream in (sys.stdout, sys.stderr):
        if name != "run" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if name in _TAKE_URLS:
        # A message about a wrong call repeats the arguments.
        arguments = [one if one.startswith("-") else set_credentials_aside(one) for one in arguments]
    if name == "bench":
        from profiler.cli.bench import repeat_flags

        arguments = repeat_flags(arguments)
    build_app(name)(args=arguments, prog_name="profiler", obj=afterwards)
