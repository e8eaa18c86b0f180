"""Python imports this at startup under ``lsscov run``, which puts its directory in PYTHONPATH.

Subprocesses inherit that variable and may be other interpreters, so this file uses only syntax
that every Python accepts, and patches only the interpreter that LSSCOV_RUN_PREFIX identifies.
"""

import os
import sys

_directory = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _directory]

if os.environ.get("LSSCOV_RUN_PREFIX") == sys.prefix:
    from lsscov.dropins.patching import patch_libraries

    if "LSSCOV_RUN_REPORT" in os.environ:
        from lsscov.dropins.report import start_report

        _main_pid, _report_directory = os.environ["LSSCOV_RUN_REPORT"].split(":", 1)
        start_report(_report_directory, int(_main_pid))
    patch_libraries()

# Import the sitecustomize that this one shadows. If there is none, `site` ignores the ImportError.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
