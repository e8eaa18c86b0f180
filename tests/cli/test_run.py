import os
import re

import pytest
from helpers import run_command, run_failing_command

STATE_SCRIPT = """
import sys, traceback
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
print(sys.modules["__main__"].__dict__ is globals(), {"numpy", "scipy"} & set(sys.modules))
traceback.print_stack()
"""
POOL_SCRIPT = """
import multiprocessing, sys
import numpy as np
from scipy.special import j0

if __name__ == "__main__":
    np.cov([1.0, 2.0])
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        print(*pool.map(np.cov, [[1.0, 3.0]] * 5), *pool.map(j0, [0.0] * 3))
        pool.map(np.loadtxt, [["1 2"]] * 2)
"""


def assert_same_as_python(directory, *arguments):
    results = [
        run_command(*arguments, cwd=directory, python=prefix)
        for prefix in [(), ("-m", "lsscov", "run")]
    ]
    expected, actual = [(r.returncode, r.stdout, r.stderr) for r in results]
    assert actual == expected
    return results[1]


@pytest.mark.parametrize("program", [["tools/state.py"], ["-m", "tools.state"]])
def test_interpreter_state_equals_python(tmp_path, program):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/state.py").write_text(STATE_SCRIPT)
    result = assert_same_as_python(tmp_path, *program, "--report", "-h", "--", "-I", "a b")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(3)", 3),
        ("import numpy; int('x')", 1),
        ("def (", 1),
        ("raise KeyboardInterrupt", -2),
    ],
)
def test_exit_status_and_traceback_equal_python(tmp_path, source, status):
    (tmp_path / "a.py").write_text(source)
    assert assert_same_as_python(tmp_path, "a.py").returncode == status


def test_existing_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("marker = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    script = "import sys; print(sys.modules['sitecustomize'].marker)"
    assert assert_same_as_python(tmp_path, "-c", script).stdout == "7\n"


def test_numpy_functions_do_not_import_scipy(tmp_path):
    script = """
import sys, numpy as np
np.savetxt("a.txt", np.random.default_rng(0).normal(size=(700, 400)))
np.cov(np.loadtxt("a.txt")), np.corrcoef(np.genfromtxt("a.txt").T)
assert "scipy" not in sys.modules
"""
    result = run_command("run", "--report", "-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("accelerated") == 5


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_report_includes_workers(tmp_path, monkeypatch, start_method):
    (tmp_path / "pool.py").write_text(POOL_SCRIPT)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = run_command("run", "--report", "pool.py", start_method, cwd=tmp_path)
    assert result.stdout == "2.0 2.0 2.0 2.0 2.0 1.0 1.0 1.0\n", result.stderr
    assert re.findall(r"^ +(\d+) +(\S+) +(.*)", result.stderr, re.MULTILINE) == [
        ("6", "numpy.cov", "accelerated"),
        ("2", "numpy.loadtxt", "fell back: a list of lines"),
        ("3", "scipy.special.j0", "accelerated"),
    ]
    assert not list(tmp_path.glob("lsscov-*"))


def test_invalid_arguments():
    assert "needs a script" in run_failing_command("run")
    assert "-I disables the patches" in run_failing_command("run", "-W", "error", "-uI", "a.py")
