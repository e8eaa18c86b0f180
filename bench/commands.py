"""Every subcommand, start-up included, against an equivalent NumPy script where one exists."""

import shlex
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import (
    compare_times,
    format_duration,
    get_data_directory,
    measure_seconds,
    print_row,
    run_python,
    unpack_patchy,
)
from helpers import compute_scaled_error

import lsscov
from lsscov.cli.main import COMMANDS
from lsscov.inference import apm

MOCKS_SCRIPT = """
import glob, sys
import numpy as np
mocks = [np.loadtxt(name)[:, 1:].T.ravel() for name in sorted(glob.glob(sys.argv[1]))]
np.save("script.npy", np.cov(mocks, rowvar=False))
"""
DES_Y6_SCRIPT = """
import sys
import numpy as np
from scipy.interpolate import CubicSpline
sys.path.append(sys.argv[1])
import dense
table, area = np.loadtxt(sys.argv[2]), 4273.42 * (np.pi / 180) ** 2
C, (a, b) = np.empty((6, 6, 35001)), np.triu_indices(6)
C[a, b] = C[b, a] = CubicSpline(table[:, 0], table[:, 1:].T, axis=1)(np.arange(35001))
noise = area / np.array([2854542, 3266097, 3898672, 3404744, 1752169, 761332])
theta, autos = np.radians(np.linspace(0.2, 5, 25)), [(i, i) for i in range(6)]
np.save("script.npy", dense.compute_curved_covariance(theta, C, noise, autos, area))
"""


def build_command_lines(data_root, patchy_glob):
    survey = "--area-sr 1.31 --density-sr 1e6"
    projection = f"--nz nz.txt --omega-m 1 {survey}"
    pk_options = "--columns P0 --x-range 0.02 0.3 --model pk-bao --set sigma_nl=8"
    pk_options += f" --linear-power {data_root}/linear_pk/patchy.txt"
    densities = "0.18555,0.21230,0.25342,0.22131,0.11389,0.04949"
    return {
        "mocks": f"'{patchy_glob}' -o c.npz --overwrite",
        "w-covariance": f"--p2 {data_root}/des_y6/model_cl.txt --edges linear:0.2:5:24 --unit deg "
        f"--area-deg2 4273.42 --density-arcmin2 {densities} --curved -o w.npy --overwrite",
        "inspect": f"'{patchy_glob}'",
        "run": "-c pass",
        "merge": "a.npz b.npz -o m.npz --overwrite",
        "export": "c.npz -o c.txt --overwrite",
        "check": f"'{patchy_glob}'",
        "factors": "--n-mocks 600 --n-bins 70 -p 11",
        "plan": "--n-bins 70 -p 11 --percent 5",
        "overlap": "a.npz b.npz --overlap 0.5 -o o.npz --overwrite",
        "monte-carlo": "--n-mocks 600 --n-bins 70 --runs 10000",
        "fit": f"{data_root}/patchy_pk/pk_boss_ngc_z3_fkp.txt --mocks '{patchy_glob}' {pk_options}",
        "fit-mocks": f"'{patchy_glob}' {pk_options}",
        "scan": f"'{patchy_glob}' {pk_options}",
        "p2-covariance": f"--p2 p2.txt --edges log:10:1000:20 {survey}",
        "invert": f"w.txt --unit deg {projection} -o i.npz --overwrite",
        "fit-cdm": "i.npz",
        "turnover": "i.npz --k-turn 0.1",
        "forecast": projection,
        "demo": "",
    }


def run():
    bench_directory = Path(__file__).parent.resolve()
    with tempfile.TemporaryDirectory() as name:
        directory, K, z = Path(name), np.geomspace(1, 1e5, 200), np.linspace(0, 0.8, 400)
        patchy_glob = unpack_patchy(directory)
        for index, part in enumerate("ab"):
            lsscov.estimate(patchy_glob, part=(index, 2)).save(directory / f"{part}.npz")
        np.savetxt(directory / "p2.txt", np.transpose([K, apm.compute_p2(K)]))
        np.savetxt(directory / "nz.txt", np.transpose([z, z**2 * np.exp(-((z / 0.0915) ** 1.5))]))
        np.savetxt(directory / "w.txt", np.transpose([apm.BINS.centres, apm.reconstruct_w()]))
        lines = build_command_lines(get_data_directory().resolve(), patchy_glob)
        assert set(lines) == set(COMMANDS)
        scripts = {
            "mocks": [MOCKS_SCRIPT, patchy_glob],
            "w-covariance": [
                DES_Y6_SCRIPT,
                bench_directory.parent / "tests",
                get_data_directory().resolve() / "des_y6/model_cl.txt",
            ],
        }
        for name, line in {"--help": "", **lines}.items():
            run_command = partial(
                run_python, "-m", "lsscov", name, *shlex.split(line), cwd=directory
            )
            if name in scripts:
                run_command(), run_python("-c", *scripts[name], cwd=directory)
                is_mocks = name == "mocks"
                actual = lsscov.read_covariance(
                    directory / ("c.npz" if is_mocks else "w.npy"), exact=not is_mocks
                )
                assert (
                    compute_scaled_error(actual.covariance, np.load(directory / "script.npy"))
                    < 1e-3
                )
                compare_times(
                    f"`lsscov {name}`",
                    lambda s=scripts[name]: run_python("-c", *s, cwd=directory),
                    run_command,
                    "2x" if is_mocks else "",
                    "a NumPy script",
                )
            else:
                print_row(
                    f"`lsscov {name}`",
                    "",
                    format_duration(measure_seconds(run_command)),
                    "",
                    "0.3 s" if name == "--help" else "",
                    "",
                )
        for module in ("numpy", "scipy.linalg"):
            print_row(
                f"for scale, `import {module}`",
                format_duration(measure_seconds(lambda m=module: run_python("-c", f"import {m}"))),
                *[""] * 4,
            )
