import importlib.util
import re
from pathlib import Path

import pytest
from helpers import run_command

TEXT = (Path(__file__).parents[2] / "docs/samplers.md").read_text()


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["cobaya", "getdist", "jax", "xarray"])),
    reason="the examples need cobaya, getdist, jax and xarray",
)
def test_examples_run(tmp_path):
    for name, language in [("examples.py", "python"), ("run.yaml", "yaml")]:
        blocks = re.findall(f"```{language}\n(.*?)```", TEXT, re.DOTALL)
        (tmp_path / name).write_text("".join(blocks))
    for arguments in (["examples.py"], ["-m", "cobaya", "run", "run.yaml", "--no-mpi"]):
        result = run_command(cwd=tmp_path, python=arguments)
        assert result.returncode == 0, result.stdout + result.stderr
    assert "of which these data constrain 2.00" in result.stdout
    assert (tmp_path / "chains/power.1.txt").stat().st_size
