"""Run NumPy's and SciPy's own tests of the patched functions under `lsscov run`.

The tests ship in their wheels. Other arguments go to pytest. The exit status is pytest's.
"""

import subprocess
import sys
import tempfile

# Test modules, and the `-k` expression that selects from them.
SUITES = [
    (
        [f"numpy.lib.tests.test_{name}" for name in ("io", "loadtxt", "regression")],
        "not large_zip and not big_arrays and not TestSavez and not TestSaveLoad",
    ),
    (
        ["numpy.lib.tests.test_function_base", "numpy.ma.tests.test_extras"],
        "TestCov or TestCorrCoef",
    ),
    (["scipy.special.tests.test_spherical_bessel"], ""),
    (
        [
            f"scipy.special.tests.test_{name}"
            for name in ("basic", "data", "nan_inputs", "ufunc_signatures")
        ],
        "Bessel or bessel or j0 or j1 or jv or jn",
    ),
]  # fmt: skip


def main(arguments):
    status = 0
    for modules, selection in SUITES:
        command = [sys.executable, "-m", "lsscov", "run", "-m", "pytest", "-q"]
        command += ["-p", "no:cacheprovider", "--pyargs", *modules, "-k", selection, *arguments]
        with tempfile.TemporaryDirectory() as directory:
            status = max(status, abs(subprocess.run(command, cwd=directory).returncode))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
