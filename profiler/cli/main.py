"""The entry point: it builds the command line, and turns every user's error into one message and exit status 2."""

import importlib
import io
import sys
from collections.abc import Callable

import typer

from profiler import __version__
from profiler.common.errors import ProfilerError
from profiler.common.urls import set_credentials_aside, without_secrets

# Each is the name of a module in this package. `--help` lists them in this order.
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
    "attach",
    "bench",
    "compare",
)
ALIASES = {"analyze": "analyse"}
_COMMANDS_THAT_TAKE_URLS = ("analyse", "analyze", "diff", "merge", "report", "view", "recover")
_USER_ERROR_STATUS = 2


def main(arguments: list[str] | None = None) -> None:
    """Run the command that `arguments` name, which by default are those of this process."""
    if arguments is None:
        arguments = sys.argv[1:]
    # A command can append to this list, which it gets as `context.obj`.
    deferred_actions: list[Callable[[], None]] = []
    try:
        _dispatch(arguments, deferred_actions)
    except (ProfilerError, OSError) as error:
        from profiler.report.console import strip_control_codes

        print(f"error: {strip_control_codes(without_secrets(str(error)))}", file=sys.stderr)
        sys.exit(_USER_ERROR_STATUS)
    except SystemExit as exit_request:
        if exit_request.code or not deferred_actions:
            raise
    # A user's script runs outside our handlers and typer's, so that its errors and exit status stay its own.
    for action in deferred_actions:
        action()


def build_app(first_argument: str) -> typer.Typer:
    """Return an app with only the command that `first_argument` names, or with all of them if it names none.

    Imports are much of a short command's time, so the other commands are not imported.
    """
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

    is_command = first_argument in COMMANDS or first_argument in ALIASES
    names = (first_argument,) if is_command else COMMANDS
    for name in names:
        module = importlib.import_module(f"profiler.cli.{ALIASES.get(name, name)}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


def _dispatch(arguments: list[str], deferred_actions: list[Callable[[], None]]) -> None:
    name = arguments[0] if arguments else ""
    # Under `profiler run` the streams are the script's, so they stay as they are.
    if name != "run":
        _escape_unencodable_output()
    if name in _COMMANDS_THAT_TAKE_URLS:
        # A message about a wrong call repeats the arguments, so they must hold no credentials.
        arguments = [word if word.startswith("-") else set_credentials_aside(word) for word in arguments]
    if name == "bench":
        from profiler.cli.bench import repeat_flags

        arguments = repeat_flags(arguments)
    app = build_app(name)
    app(args=arguments, prog_name="profiler", obj=deferred_actions)


def _escape_unencodable_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
