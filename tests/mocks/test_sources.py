import gzip
import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_scaled_error

import lsscov
from lsscov.io import batch, files, paths


@pytest.fixture
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("output_directory")


def test_the_patchy_archive_is_not_unpacked(data, patchy_covariance, monkeypatch):
    monkeypatch.setattr(batch, "parse_table", None)  # every member takes the compiled path
    result = lsscov.estimate(data / "patchy_pk/patchy_ngc_z3.tar.gz")
    assert compute_scaled_error(result.covariance, patchy_covariance[:234, :234]) < 1e-12


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archives(mock_files, tmp_path, output_directory, archive_format):
    for name in ("README.md", "._pk_1.txt"):
        (tmp_path / name).write_text("not a mock")
    archive = Path(shutil.make_archive(output_directory / "mocks", archive_format, tmp_path))
    assert np.array_equal(lsscov.read_mocks(archive).values, mock_files[1])
    assert np.array_equal(lsscov.read_mocks(archive / "pk_?.txt").values, mock_files[1][:9])
    with pytest.raises(OSError, match="no file in"):
        lsscov.estimate(archive / "xi_*")
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(ValueError, match=r"mocks\."):
        lsscov.estimate(archive)


def test_tar_truncated_between_members_raises(mock_files, tmp_path, output_directory):
    archive = Path(shutil.make_archive(output_directory / "mocks", "tar", tmp_path))
    with tarfile.open(archive) as tar:
        offset = tar.getmembers()[20].offset
    archive.write_bytes(archive.read_bytes()[:offset])
    with pytest.raises(ValueError, match="truncated"):
        lsscov.estimate(archive)


def test_error_names_the_invalid_member(mock_files, tmp_path, output_directory):
    (tmp_path / "pk_7.txt").write_text("0.01 1 2\n0.03 1 2x\n")
    with pytest.raises(ValueError, match=r"mocks\.zip/pk_7\.txt, line 2"):
        lsscov.estimate(shutil.make_archive(output_directory / "mocks", "zip", tmp_path))


def test_gzip_and_one_directory_per_mock(mock_files, tmp_path, output_directory):
    for number in range(1, 31):
        (directory := output_directory / str(number)).mkdir()
        (directory / "pk.txt.gz").write_bytes(
            gzip.compress((tmp_path / f"pk_{number}.txt").read_bytes())
        )
    for source in (output_directory, output_directory / "*/pk.txt.gz"):
        assert np.array_equal(lsscov.read_mocks(source).values, mock_files[1])
    (output_directory / "3/log").write_text("1")
    with pytest.raises(ValueError, match="not one file in each"):
        lsscov.estimate(output_directory)


def test_stacks(mock_files, output_directory):
    h5py = pytest.importorskip("h5py")

    pattern, values = mock_files
    x, tables = (
        np.arange(12.0) / 2,
        np.stack([np.loadtxt(n) for n in lsscov.read_mocks(pattern).names]),
    )
    np.savez_compressed(output_directory / "a.npz", pk=values, k=x)
    np.savez(output_directory / "b.npz", pre=values + 1, post=np.asfortranarray(tables))
    with h5py.File(output_directory / "c.h5", "w") as file:
        file.create_dataset("run/pk", data=values, chunks=(4, 12))
        file["run/k"] = x
    np.savetxt(output_directory / "d.txt", values)
    np.savetxt(output_directory / "e.csv", np.column_stack([np.arange(30), values]), delimiter=",")
    np.savetxt(output_directory / "f.txt", np.vstack([x, values]))
    for i, block in enumerate(np.split(values, [4, 20])):
        np.save(output_directory / f"block_{i}.npy", block)
    for name, options in [
        ("a.npz", {"x": "k"}), ("b.npz", {"key": "post"}), ("c.h5", {"x": "run/k"}), ("d.txt", {}),
        ("e.csv", {}), ("f.txt", {}), ("block_*", {"stacked": True}),
    ]:  # fmt: skip
        mocks = lsscov.read_mocks(output_directory / name, **options)
        assert np.array_equal(mocks.values, values), name
        if name[0] in "acf":
            assert np.array_equal(mocks.x, x)
    assert np.array_equal(lsscov.read_mocks(list(tables)).values, values)
    with pytest.raises(ValueError, match=r"\['pre', 'post'\].*key="):
        lsscov.estimate(output_directory / "b.npz", key="pk")
    with pytest.raises(ValueError, match=r"\['pre', 'post'\].*key="):
        lsscov.estimate(output_directory / "b.npz")


@pytest.mark.parametrize(
    "x", [np.arange(2, 42), np.tile(np.arange(20) / 9, 2), np.arange(8).repeat(5) / 9]
)
def test_single_table_is_not_read_as_a_stack(tmp_path, rng, x):
    table = np.column_stack([x, rng.normal(size=(40, 3))])
    np.save(tmp_path / "one.npy", table)
    np.savetxt(tmp_path / "one.txt", table)
    for name in ("one.npy", "one.txt"):
        with pytest.raises(ValueError, match="only mock"):
            lsscov.estimate(tmp_path / name)


def test_named_column_is_not_read_by_position(mock_files, tmp_path):
    path = tmp_path / "pk_9.txt"
    path.write_text(path.read_text().replace("k P0 P2", "k P2 P4"))
    assert np.array_equal(
        lsscov.read_mocks(mock_files[0], columns="P2").values[8], mock_files[1][8, :6]
    )
    with pytest.raises(ValueError, match=r"pk_9\.txt has no column named 'P0'"):
        lsscov.estimate(mock_files[0], columns="P0")


def test_duplicate_file_raises(mock_files, tmp_path):
    shutil.copy(tmp_path / "pk_4.txt", tmp_path / "pk_40.txt")
    with pytest.raises(lsscov.OutlierError, match=r"pk_40\.txt has the same values as .*pk_4\.txt"):
        lsscov.estimate(mock_files[0])
    assert lsscov.estimate(mock_files[0], outliers="keep").n_mocks == 31


def test_size_limits(tmp_path, monkeypatch):
    for module in (paths, files):
        monkeypatch.setattr(module, "MAX_EXPANDED_BYTES", 1 << 24)
    text = b"1 2\n" * (5 << 20)
    (tmp_path / "a.gz").write_bytes(gzip.compress(text, 1))
    with zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("1.txt", text)
    with tarfile.open(tmp_path / "c.tgz", "w:gz", compresslevel=1) as archive:
        member = tarfile.TarInfo("1.txt")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text))
    (tmp_path / "d.txt").write_bytes(text.replace(b"\n", b" "))
    for name in ("a.gz", "b.zip", "c.tgz", "d.txt"):
        with pytest.raises(ValueError, match="the limit"):
            lsscov.estimate(tmp_path / name)
    with pytest.raises(ValueError, match=r"1,000,000 bins needs 16,000\.0 GB"):
        lsscov.estimate(np.zeros((3, 10**6)))


def test_one_npy_table_per_mock(tmp_path, rng):
    tables = np.stack([np.tile(np.arange(1, 5), (9, 1)), rng.normal(size=(9, 4))], axis=2).astype(
        "f4"
    )
    for i, table in enumerate(tables):
        np.save(tmp_path / f"{i}.npy", np.asfortranarray(table) if i == 5 else table)
    assert np.array_equal(lsscov.read_mocks(tmp_path).values, tables[..., 1])
    np.save(tmp_path / "7.npy", tables[7] + np.float32(1))
    with pytest.raises(ValueError, match=r"7\.npy has x = 2"):
        lsscov.estimate(tmp_path)
