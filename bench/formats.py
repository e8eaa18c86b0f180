"""1000 mocks in each format, against a loop over its standard reader."""

import gzip
import itertools
import json
import re
import struct
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import sacc
import treecorr
import twopoint
from harness import compare_times, get_data_directory, time_call, unpack_patchy

import lsscov

N = 1000


def write_copies(directory, source):
    """Yield copies of a file in which every nonzero measurement differs."""
    (directory := directory / f"of_{source.name}").mkdir()
    content, values = source.read_bytes(), lsscov.read_data(source).values
    values, rng = values[np.isfinite(values) & (values != 0)], np.random.default_rng(0)
    if source.suffix == ".json":  # the stored monopole includes the shot noise
        values = np.append(values, values + json.loads(content)["attrs"]["shotnoise"])
    words = {
        word
        for word in re.findall(rb"-?\d+\.\d+(?:e.\d+)?", content)
        if np.isclose(float(word), values, rtol=1e-13, atol=0).any()
    }

    def randomize_digits(match):
        if match[0] not in words:
            return match[0]
        return match[1] + bytes(rng.integers(48, 58, len(match[2])).tolist()) + match[3]

    template = sacc.Sacc.load_hdf5(str(source)) if source.suffix == ".hdf5" else None
    for index in range(N):
        path = directory / f"{index}_{source.name}"
        if source.suffix in (".txt", ".json"):
            path.write_bytes(re.sub(rb"(-?\d+\.)(\d+)((?:e.\d+)?)", randomize_digits, content))
        elif source.suffix == ".hdf5":  # sacc compresses its tables
            template.mean = values * rng.normal(1, 0.01, len(values))
            template.save_hdf5(str(path))
        else:
            changed = content
            for value, order in itertools.product(values, ("<d", ">d")):
                replacement = struct.pack(order, value * rng.normal(1, 0.01))
                changed = changed.replace(struct.pack(order, value), replacement)
            path.write_bytes(changed)
        yield path


def read_lsstypes(path):
    """lsstypes is not on PyPI. It reads the whole tree with h5py; this reads only the values."""
    with h5py.File(path) as file:
        return np.concatenate([file[f"{ell}/value"][1:] for ell in "024"])


def read_nbodykit(path):
    """nbodykit does not install on this Python. It calls json.load, and then builds its arrays."""
    state = json.loads(Path(path).read_text())
    cells = np.array(
        [[c["__complex__"][0] for c in row[1:4]] for row in state["poles"]["data"]["__data__"]]
    )
    return (cells - [state["attrs"]["shotnoise"], 0, 0]).T.ravel()


def compare_format(job, source, baseline, notes="", **options):
    expected, elapsed = time_call(baseline)
    np.testing.assert_allclose(lsscov.read_mocks(source, **options).values, expected, rtol=1e-12)
    assert ((np.ptp(expected, axis=0) != 0) | (np.asarray(expected[0]) == 0)).all(), job
    compare_times(
        f"`read_mocks`, {job}", elapsed, lambda: lsscov.read_mocks(source, **options), "2x", notes
    )


def compare_library_formats(directory):
    formats, y1 = (
        get_data_directory() / "formats",
        sacc.Sacc.load(str(get_data_directory() / "des_y1/sacc_data.hdf5")),
    )
    y1.keep_indices(np.arange(54))
    y1.covariance = None
    y1.save_fits(str(directory / "w_sacc.fits"))
    y1.save_hdf5(str(directory / "w_sacc.hdf5"))
    skip = {"x_range": (0.01, 1)}
    for job, source, read, notes, options in [
        (
            "TreeCorr text",
            formats / "treecorr_nn.txt",
            lambda p: np.loadtxt(p)[:, 3],
            "`loadtxt`",
            {},
        ),
        (
            "TreeCorr FITS",
            formats / "treecorr_nn.fits",
            lambda p: treecorr.NNCorrelation.from_file(p).xi,
            "`from_file`",
            {},
        ),
        (
            "pycorr text",
            formats / "pycorr_poles.txt",
            lambda p: np.loadtxt(p)[:, 2:].T.ravel(),
            "`loadtxt`",
            {},
        ),
        (
            "pypower text",
            formats / "pypower_poles.txt",
            lambda p: np.loadtxt(p, complex)[1:, 3:].real.T.ravel(),
            "`loadtxt`",
            skip,
        ),
        (
            "lsstypes",
            formats / "lsstypes_spectrum_poles.h5",
            read_lsstypes,
            "h5py, values only",
            skip,
        ),
        ("nbodykit", formats / "nbodykit_pk_NGC.json", read_nbodykit, "`json.loads`", {}),
        (
            "2pt FITS",
            formats / "cosmosis_2pt_wtheta.fits",
            lambda p: twopoint.TwoPointFile.from_fits(p).spectra[0].value,
            "twopoint",
            {},
        ),
        ("SACC FITS", directory / "w_sacc.fits", lambda p: sacc.Sacc.load_fits(p).mean, "sacc", {}),
        ("SACC HDF5", directory / "w_sacc.hdf5", lambda p: sacc.Sacc.load_hdf5(p).mean, "sacc", {}),
    ]:
        paths = list(map(str, write_copies(directory, source)))
        compare_format(
            job, paths, lambda paths=paths, read=read: [read(p) for p in paths], notes, **options
        )


def compare_containers(directory):
    def read_vector(source, **options):
        return np.loadtxt(source, **options)[:, 1:].T.ravel()

    paths = lsscov.read_mocks(unpack_patchy(directory)).names[:N]
    texts = [Path(path).read_bytes() for path in paths]
    for suffix, change, options in [
        (".gz", gzip.compress, {}),
        (
            ".csv",
            lambda text: text.replace(b"\t", b",").replace(b"\n", b"\r\n"),
            {"delimiter": ","},
        ),
    ]:
        names = [path + suffix for path in paths]
        for name, text in zip(names, texts, strict=True):
            Path(name).write_bytes(change(text))
        job = "gzipped text" if suffix == ".gz" else "CSV with CRLF"
        compare_format(
            job,
            names,
            lambda n=names, o=options: [read_vector(name, **o) for name in n],
            "`loadtxt`",
        )

    with (
        tarfile.open(directory / "a.tgz", "w:gz", format=tarfile.GNU_FORMAT) as tar,
        zipfile.ZipFile(directory / "a.zip", "w", 8) as zipped,
    ):
        for path in paths:
            tar.add(path, Path(path).name)
            zipped.write(path, Path(path).name)

    def read_tar(read=read_vector):
        with tarfile.open(directory / "a.tgz") as tar:
            return [read(tar.extractfile(member)) for member in tar]

    def read_zip(read=read_vector):
        with zipfile.ZipFile(directory / "a.zip") as zipped:
            return [read(zipped.open(name)) for name in zipped.namelist()]

    for job, name, baseline in [("tar.gz", "a.tgz", read_tar), ("zip", "a.zip", read_zip)]:
        library_seconds = time_call(lambda baseline=baseline: baseline(lambda file: file.read()))[1]
        compare_format(
            job,
            directory / name,
            baseline,
            f"the library alone takes {1e3 * library_seconds:.0f} ms",
        )

    values = np.array(read_zip())
    np.savetxt(directory / "stack.txt", values)
    compare_format(
        "a table of one mock a row",
        directory / "stack.txt",
        lambda: np.loadtxt(directory / "stack.txt"),
        "`loadtxt`",
    )
    names = [f"{path}.npy" for path in paths]
    for name, row in zip(names, values, strict=True):
        np.save(name, row)
    compare_format(
        "one .npy a mock", names, lambda: [np.load(name) for name in names], "`numpy.load`"
    )
    np.savez(directory / "stack.npz", values)
    compare_format(
        "an .npz stack",
        directory / "stack.npz",
        lambda: np.load(directory / "stack.npz")["arr_0"],
        "`numpy.load`, which is the limit",
    )


def run():
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        compare_library_formats(Path(name))
        compare_containers(Path(name))
