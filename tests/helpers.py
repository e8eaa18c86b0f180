import subprocess
import sys
from pathlib import Path

import numpy as np
import scipy.linalg


def compute_scaled_error(matrix, reference):
    """The largest difference in units of sigma_i sigma_j."""
    sigma = np.sqrt(np.diag(reference))
    return np.abs((matrix - reference) / np.outer(sigma, sigma)).max()


def compute_chi2_error(matrix, reference):
    return np.abs(scipy.linalg.eigvalsh(matrix, reference) - 1).max()


def run_command(*arguments, cwd=None, python=("-m", "lsscov")):
    return subprocess.run(
        [sys.executable, *python, *map(str, arguments)],
        capture_output=True, text=True, cwd=cwd, check=False,
    )  # fmt: skip


def run_failing_command(*arguments, cwd=None):
    """The message of a command that must fail cleanly."""
    result = run_command(*arguments, cwd=cwd)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert not result.stdout
    return result.stderr


def load_reference(name, **options):
    return np.loadtxt(Path(__file__).parent / "reference" / name, **options)
