import numpy as np
import pytest

import lsscov

ducc0 = pytest.importorskip("ducc0")
fits = pytest.importorskip("astropy.io.fits")

RING_MAP = np.random.default_rng(0).integers(0, 5, 3072) / 4 * (np.arange(3072) < 1500)
NEST_TO_RING = ducc0.healpix.Healpix_Base(16, "NEST").nest2ring(np.arange(3072))
NESTED_MAP = RING_MAP[NEST_TO_RING]
COVERED = np.flatnonzero(NESTED_MAP)[::-1]
UNSEEN_MAP = np.where(RING_MAP > 0, RING_MAP, -1.6375e30).astype(np.float32)
RING, NESTED = {"ORDERING": "RING", "NSIDE": 16}, {"ORDERING": "NESTED", "NSIDE": 16}


def write_table(path, columns, header):
    dtype = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
    hdu = fits.BinTableHDU(np.rec.fromarrays(list(columns.values()), dtype=dtype))
    hdu.header.update(header)
    hdu.writeto(path)
    return path


def assert_matches_map(path, **options):
    mask = lsscov.Survey(mask=path, density_sr=1, **options).mask
    assert np.array_equal(mask.pixels, COVERED[::-1])
    assert np.array_equal(mask.coverage, NESTED_MAP[COVERED[::-1]])


@pytest.mark.parametrize("suffix", [".fits", ".fits.gz"])
@pytest.mark.parametrize(
    ("columns", "header"),
    [
        ({"T": UNSEEN_MAP.reshape(3, 1024)}, RING | {"INDXSCHM": "IMPLICIT"}),
        ({"T": NESTED_MAP}, {"ORDERING": "nest"}),
        ({"T": np.where(RING_MAP > 0, RING_MAP, -99)}, RING | {"BAD_DATA": -99}),
        ({"PIXEL": COVERED, "SIGNAL": NESTED_MAP[COVERED]}, NESTED | {"INDXSCHM": "EXPLICIT"}),
        ({"hpix": NEST_TO_RING[COVERED], "ra": COVERED, "fracdet": NESTED_MAP[COVERED]}, RING),
    ],
)  # fmt: skip
def test_fits_layouts(tmp_path, columns, header, suffix):
    path = write_table(tmp_path / f"mask{suffix}", columns, header)
    assert_matches_map(path)
    assert_matches_map(str(path), nest=False)


def test_files_without_ordering(tmp_path):
    np.save(tmp_path / "mask.npy", NESTED_MAP)
    assert_matches_map(tmp_path / "mask.npy", nest=True)
    fits.PrimaryHDU(NESTED_MAP).writeto(tmp_path / "image.fits")
    assert_matches_map(tmp_path / "image.fits", nest=True)
    with pytest.raises(ValueError, match=r"image\.fits has no ORDERING"):
        lsscov.Survey(mask=tmp_path / "image.fits", density_sr=1)


def test_pixel_list_has_full_coverage(tmp_path):
    path = write_table(tmp_path / "mask.fits", {"PIXEL": COVERED}, NESTED)
    assert lsscov.Survey(mask=path, density_sr=1).area_sr == pytest.approx(
        len(COVERED) * np.pi / 768
    )


@pytest.mark.parametrize(
    ("columns", "header", "message"),
    [
        ({"T": RING_MAP}, RING | {"NSIDE": 32}, "3072 pixels.*12288 for nside 32"),
        ({"T": RING_MAP}, {"ORDERING": "NUNIQ"}, "RING or NESTED"),
        ({"T": RING_MAP}, RING | {"PIXTYPE": "HEALSPARSE"}, "HEALSPARSE"),
        ({"T": RING_MAP, "Q": RING_MAP}, RING, r"columns \['T', 'Q'\]"),
        ({"T": 100 * RING_MAP}, RING, r"coverage must lie in \[0, 1\]"),
        ({"PIXEL": np.array([3, 4, 3])}, RING, "pixel 3 more than once"),
        ({"PIXEL": np.array([3, 3072])}, RING, "from 0 to 3071"),
        ({"PIXEL": COVERED}, {"ORDERING": "RING"}, "needs NSIDE"),
    ],
)
def test_invalid_maps_raise(tmp_path, columns, header, message):
    path = write_table(tmp_path / "mask.fits", columns, header)
    with pytest.raises(ValueError, match=rf"mask\.fits.*{message}"):
        lsscov.Survey(mask=path, density_sr=1)


def test_invalid_files_raise(tmp_path):
    path = write_table(tmp_path / "mask.fits", {"T": RING_MAP}, RING)
    with pytest.raises(ValueError, match="contradicts nest=True"):
        lsscov.Survey(mask=path, nest=True, density_sr=1)
    for content in (path.read_bytes()[:9000], b"0.5 1.0\n", b""):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or is not a FITS file"):
            lsscov.Survey(mask=path, density_sr=1)
    with pytest.raises(FileNotFoundError):
        lsscov.Survey(mask=tmp_path / "absent.fits", density_sr=1)
