import glob
import os

import numpy as np
import pytest
from helpers import compute_scaled_error

import lsscov
from lsscov._kernels.ordering import compute_natural_key
from lsscov.io import batch
from lsscov.io.paths import expand_paths


def test_patchy_gives_the_authors_covariance(patchy_glob, patchy_covariance, monkeypatch):
    monkeypatch.setattr(batch, "parse_table", None)  # every file takes the compiled path
    result = lsscov.estimate(patchy_glob)
    assert (result.n_mocks, result.n_bins) == (2048, 234)
    assert compute_scaled_error(result.covariance, patchy_covariance[:234, :234]) < 1e-12
    assert np.array_equal(result.covariance, lsscov.estimate(patchy_glob).covariance)
    assert lsscov.read_mocks(patchy_glob, columns=["p0", "P2"], x_range=(0.02, 0.3)).n_bins == 112


def test_directory_listing_equals_glob(tmp_path):
    names = [
        f"a{n}{end}" for n in ("", 1, "01", 2, 10, "é", "2_10", "2_9") for end in (".txt", ".dat")
    ]
    for name in [*names, ".a3.txt", "b1.txt", *(f"a{n}{'x' * 200}.txt" for n in range(400))]:
        (tmp_path / name).touch()
    for pattern in (f"{tmp_path}/a*.txt", f"{tmp_path}/*", f"{tmp_path}/a*t"):
        assert expand_paths([pattern]) == sorted(glob.glob(pattern), key=compute_natural_key)
    listed = [os.path.basename(path) for path in expand_paths([tmp_path / "*.dat"])]
    assert listed == [f"a{n}.dat" for n in ("", "01", 1, 2, "2_9", "2_10", 10, "é")]


def test_natural_order_columns_and_cut(mock_files):
    pattern, values = mock_files
    mocks = lsscov.read_mocks(pattern, columns=[2, 1], x_range=(0.03, 0.07))
    assert [os.path.basename(name) for name in mocks.names[8:10]] == ["pk_9.txt", "pk_10.txt"]
    assert np.array_equal(mocks.values, values[:, [7, 8, 9, 1, 2, 3]])
    np.testing.assert_allclose(mocks.x, [0.03, 0.05, 0.07] * 2)


def test_every_source_gives_the_same_estimate(mock_files, tmp_path):
    pattern, values = mock_files
    mocks = lsscov.read_mocks(pattern)
    (other := tmp_path.parent / f"{tmp_path.name}[npy]").mkdir()
    np.save(other / "stack.npy", values)
    for index, row in enumerate(values):
        np.save(other / f"one_{index}.npy", row)
    tables = np.stack([np.loadtxt(name) for name in mocks.names])
    x = {"x": mocks.x[:6]}
    for source, options in [
        (pattern, {}), (tmp_path, {}), (glob.glob(pattern), {}), (tmp_path.glob("*.txt"), {}),
        (mocks, {}), (tables, {}), (values, x), (values.tolist(), x), (other / "stack.npy", x),
        (other / "one_*.npy", x), (np.load(other / "stack.npy", mmap_mode="r"), x),
        (iter(np.array_split(values, 4)), x), (iter(values), x),
    ]:  # fmt: skip
        result = lsscov.estimate(source, x_range=(0.04, 1), **options)
        assert result.n_mocks == 30
        kept = values[:, [2, 3, 4, 5, 8, 9, 10, 11]]
        assert compute_scaled_error(result.covariance, np.cov(kept.T)) < 1e-13


def test_files_with_different_syntax_in_one_set(mock_files, tmp_path):
    pattern, values = mock_files
    for number, change in enumerate([
        lambda text: "A title\n" + text.replace(" ", ";").replace(".", ","),
        lambda text: text.replace("\n", "\r\n").upper(),
        lambda text: text.rstrip(),
        lambda text: "".join(f"{a} {c} {b}\n" for a, b, c in
                             (line.split()[-3:] for line in text.splitlines())),
    ], 1):  # fmt: skip
        path = tmp_path / f"pk_{number + 1}.txt"
        path.write_text(change(path.read_text()))
    assert np.array_equal(lsscov.read_mocks(pattern).values, values)


@pytest.mark.parametrize("number", [1, 17])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:-7], "truncated"),
        (lambda text: text[:-30], "line 7 has 2 column"),
        (lambda text: text[: text.rindex("\n", 0, -1) + 1], "has another binning"),
        (lambda text: text.replace("1.0000000000000000", "1.01", 1), "must share one grid"),
        (lambda text: text[:-25] + " nan\n", r"has nan in bin 11 \(P2 at x = 0.11\)"),
    ],
)
def test_error_names_the_invalid_file(mock_files, tmp_path, number, change, message):
    path = tmp_path / f"pk_{number}.txt"
    path.write_text(change(path.read_text()))
    for function in (lsscov.estimate, lsscov.read_mocks):
        with pytest.raises(ValueError, match=rf"pk_{number}\.txt.*{message}"):
            function(mock_files[0])


def test_truncation_inside_a_free_format_number(tmp_path):
    for number in range(5):
        text = "1 0.5\n2 0.25\n3 0.125\n4 0.0625\n"
        (tmp_path / f"{number}.txt").write_text(text[:-2] if number == 3 else text)
    with pytest.raises(ValueError, match=r"3\.txt seems truncated"):
        lsscov.estimate(tmp_path)


def test_nan_outside_x_range_is_ignored(mock_files, tmp_path):
    path = tmp_path / "pk_3.txt"
    path.write_text(path.read_text()[:-25] + " nan\n")
    assert lsscov.estimate(mock_files[0], x_range=(0, 0.1)).n_bins == 10


def test_invalid_sources_raise(mock_files, tmp_path):
    pattern, values = mock_files
    paths = sorted(glob.glob(pattern))
    (tmp_path / "alias").symlink_to(paths[0])
    values[20, 3] = np.nan
    for source, options, message in [
        (tmp_path / "none_*.txt", {}, "no file matches"),
        ([*paths, tmp_path / "absent"], {}, "absent"),
        (paths[0], {}, "only mock"),
        ([*paths, paths[4]], {}, "listed twice"),
        ([*paths, tmp_path / "alias"], {}, "listed twice"),
        ([], {}, "no mocks"),
        (pattern, {"columns": [3]}, "no column 3"),
        (pattern, {"columns": ["xi"]}, "no column named 'xi'.*P0"),
        (pattern, {"columns": [0, 1]}, "x_column=None"),
        (values, {}, "row 20 has nan in bin 3"),
        (iter([values[:15], values[15:]]), {}, "row 20 has nan"),
        ([values[:5], values[5:9, :4]], {}, r"block 1 has shape \(4, 4\)"),
        (values, {"x_range": (0, 1)}, "no x"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            lsscov.estimate(source, **options)
