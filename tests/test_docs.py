import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import run_command

import lsscov

ROOT = Path(__file__).parents[1]
PAGES_WITHOUT_DATA = [
    "README.md",
    "docs/dropins.md",
    "docs/mocks.md",
    "docs/errors.md",
    "docs/estimators.md",
]
# The extras that each of the others needs.
PAGES_WITH_DATA = {
    "docs/angular.md": ["ducc0"],
    "docs/binning.md": [],
    "docs/formats.md": ["sacc", "h5py"],
    "docs/clusters.md": ["mpi4py", "distributed"],
}
EXAMPLE_FILES = {
    "boss.txt": "patchy_pk/pk_boss_ngc_z3_fkp.txt",
    "xi0.txt": "boss_dr12_xi/*monopole*",
    "xi2.txt": "boss_dr12_xi/*quadrupole*",
    "cov_xi0_xi2.txt": "boss_dr12_xi/*covariance*",
    "linear.txt": "linear_pk/patchy.txt",
    "patchy.tar.gz": "patchy_pk/patchy_ngc_z3.tar.gz",
    "treecorr_nn.fits": "formats/treecorr_nn.fits",
    "sacc_data.hdf5": "des_y1/sacc_data.hdf5",
    "des_y6_w_bin2.txt": "des_y6/wtheta_data_bin2_*",
    "des_y6_nz.txt": "des_y6/nz_*",
}


def run_examples(page, directory):
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    script = "".join(code for language, code in blocks if language == "python")
    assert script
    (directory / "examples.py").write_text(script)
    result = run_command(cwd=directory, python=["examples.py"])
    assert result.returncode == 0, result.stderr
    assert not result.stderr
    lines = "".join(code for language, code in blocks if language == "sh").replace("\\\n", "")
    # The README's commands install lsscov, or are for the reader's own files.
    for line in lines.splitlines() if page != "README.md" else ():
        run_count_option = ["--runs", "200"] * ("monte-carlo" in line)
        result = run_command(*shlex.split(line)[1:], *run_count_option, cwd=directory)
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES_WITHOUT_DATA)
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES_WITH_DATA)
def test_examples_run_on_public_data(page, tmp_path, data, patchy_glob):
    for extra in PAGES_WITH_DATA[page]:
        pytest.importorskip(extra)
    for name, pattern in EXAMPLE_FILES.items():
        (tmp_path / name).symlink_to(next(data.resolve().glob(pattern)))
    (tmp_path / "mocks").symlink_to(Path(patchy_glob).parent)
    k = np.geomspace(1e-5, 1e4, 500)
    np.savetxt(tmp_path / "power.txt", np.column_stack([k, lsscov.cdm_power(k, 0.2, 0.62)]))
    run_examples(page, tmp_path)


def test_api_page_lists_every_public_name():
    names = re.findall(r"^   (\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(names) == sorted(lsscov.__all__)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_resolve(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\(([\w./]+)(?:#([\w-]+))?\)", text):
        assert (page.parent / name).exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
