"""`lsscov run`: a Python program with the drop-ins in place of NumPy's and SciPy's functions."""

import os
import sys
from pathlib import Path

_HELP = """\
usage: lsscov run [--report] [PYTHON_OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]

Run a Python program with loadtxt, genfromtxt, savetxt, cov and corrcoef of NumPy, and j0, j1, jv,
jn and spherical_jn of SciPy, replaced by lsscov's. The other arguments go to Python unchanged.

options:
  -h, --help  show this help message and exit
  --report    At exit, print the calls that were accelerated and those that fell back, with the
              reason, on standard error."""


def run_program(arguments: list[str]) -> None:
    """Run a Python program with faster NumPy and SciPy functions."""
    has_report = arguments[:1] == ["--report"]
    python_arguments = arguments[1:] if has_report else arguments
    if python_arguments[:1] in (["-h"], ["--help"]):
        print(_HELP)
        return
    if not python_arguments:
        raise ValueError("run needs a script, or -m and a module; see lsscov run --help.")
    _validate_python_options(python_arguments)
    startup_directory = str(Path(__file__).parents[1] / "dropins/startup")
    search_path = filter(None, [startup_directory, os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search_path),
        "LSSCOV_RUN_PREFIX": sys.prefix,
    }
    if has_report:
        import tempfile

        environment["LSSCOV_RUN_REPORT"] = f"{os.getpid()}:{tempfile.mkdtemp(prefix='lsscov-')}"
    # A new interpreter in this process gives the program Python's own argv, __main__, tracebacks,
    # signals and exit status, and its workers inherit the patches through the environment.
    os.execve(sys.executable, [sys.executable, *python_arguments], environment)


def _validate_python_options(arguments: list[str]) -> None:
    """Reject the options under which Python would run the program without the patches."""
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-") or argument in ("-", "--"):
            return
        for index, letter in enumerate(argument[1:], 2):
            if letter in "EIS":
                raise ValueError(f"Python's option -{letter} disables the patches; remove it.")
            if letter in "cm":
                return
            if letter in "WX-":
                if index == len(argument):
                    next(remaining, None)  # the option's value
                break
