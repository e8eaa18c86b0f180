"""The entry point."""

import argparse
import importlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Mapping

from ..io.reporting import report_interpretations
from . import common
from .parsing import Option, add_arguments, call_command

# Each command, in the order of the help, and the function that runs it.
COMMANDS = {
    "demo": "demo.run_demo",
    "inspect": "inspection.run_inspect",
    "mocks": "mocks.run_mocks",
    "merge": "mocks.run_merge",
    "export": "mocks.run_export",
    "check": "mocks.run_check",
    "factors": "factors.run_factors",
    "plan": "factors.run_plan",
    "overlap": "factors.run_overlap",
    "monte-carlo": "factors.run_monte_carlo",
    "fit": "fits.run_fit",
    "fit-mocks": "fits.run_fit_mocks",
    "scan": "fits.run_scan",
    "w-covariance": "w_covariance.run_w_covariance",
    "p2-covariance": "w_covariance.run_p2_covariance",
    "invert": "inversion.run_invert",
    "fit-cdm": "inversion.run_fit_cdm",
    "turnover": "inversion.run_turnover",
    "forecast": "inversion.run_forecast",
    "run": "run.run_program",
}

# An argument of the library in a message: key=, stacked=True, outliers='drop', or x_range alone.
_ARGUMENT = re.compile(r"(?<![^\s(])(\w+)(?:=(True|False|None|'\w+'|)(?![^\s,.;:)])|\b(?![./=]\S))")


def main() -> None:
    """Run the command. An error that a user can cause ends in a message, not a traceback."""
    warnings.formatwarning = lambda message, *_, **__: (
        f"lsscov: warning: {common.escape_controls(str(message))}\n"
    )
    try:
        _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        print("lsscov: interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # the reader, such as head, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (ValueError, OSError, MemoryError, OverflowError) as error:
        message = str(error) or "out of memory"
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        sys.exit(f"lsscov: {common.escape_controls(message)}")


def translate_arguments(message: str, options: Mapping[str, Option]) -> str:
    """Replace the library's arguments in `message` by the flags of the command's `options`."""
    flags = {name: option.get_flags(name)[0] for name, option in options.items() if option.has_flag}
    flags |= {option.argument: flags[name] for name, option in options.items() if option.argument}

    def translate_match(match: re.Match[str]) -> str:
        flag, value = flags.get(match[1]), match[2]
        if flag is None or (value is None and "_" not in match[1]):
            return match[0]
        if value == "False":
            return f"--no-{flag[2:]}"
        return flag if value in (None, "", "True") else f"{flag} {value.strip("'").lower()}"

    return _ARGUMENT.sub(translate_match, message)


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] == ["run"]:
        _import_command("run")(arguments[1:])
    elif arguments[:1] and arguments[0] in COMMANDS:
        _run_command(arguments[0], arguments[1:])
    elif arguments == ["--version"]:
        from .. import __version__
        from .._kernels.simd import LEVEL

        print(f"lsscov {__version__} ({LEVEL} kernels)")
    else:
        description = "Covariance matrices for galaxy clustering."
        parser = _create_parser("lsscov", description, "%(prog)s COMMAND ...")
        parser.add_argument("--version", action="store_true", help="show the version and exit")
        subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for name in COMMANDS:
            subparsers.add_parser(name, help=_import_command(name).__doc__)
        parser.parse_args(arguments[:1] or ["--help"])


def _run_command(name: str, arguments: list[str]) -> None:
    command = _import_command(name)
    parser = _create_parser(f"lsscov {name}", command.__doc__, "%(prog)s [options] ...")
    options = add_arguments(parser, command)
    values = vars(parser.parse_intermixed_args(arguments))
    common.INPUT_ARGUMENTS.set(
        [value for key, value in values.items() if not options[key].is_output]
    )
    try:
        with report_interpretations(_print_interpretation):
            call_command(command, values)
    except ValueError as error:
        raise ValueError(translate_arguments(str(error), options)) from error
    except FileExistsError as error:
        raise OSError(translate_arguments(str(error), options)) from error


def _print_interpretation(line: str) -> None:
    print(f"lsscov: read {common.escape_controls(line)}", file=sys.stderr)


def _import_command(name: str) -> Callable[..., None]:
    module_name, function_name = COMMANDS[name].split(".")
    module = importlib.import_module(f"{__package__}.{module_name}")
    command: Callable[..., None] = getattr(module, function_name)
    return command


def _create_parser(name: str, description: str | None, usage: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        name, usage, description, allow_abbrev=False, suggest_on_error=True
    )
