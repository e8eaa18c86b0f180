"""Reading and writing results and covariances."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

import lsscov

from ._typing import Floats, Indices, PathLike
from ._utils.linalg import Whitener, check_symmetric
from ._utils.validation import as_finite_array, validate_integer
from .covariance.base import Covariance, align_covariance
from .covariance.noise import NoiseModel
from .covariance.registry import STORED_KINDS, build_covariance, decode_covariance
from .data.alignment import align_bins
from .data.binned import HasBins
from .data.bins import Bins
from .exceptions import IndefiniteError
from .io.files import check_writable, open_atomic, read_content, translate_read_errors
from .io.matrices import Matrix, get_suffix, read_own_matrix, write_matrix
from .io.registry import detect_format, open_document, parse_covariance, read_table
from .io.reporting import report_interpretation
from .io.stored import detect_result_kind, read_result
from .mocks.reading import ReadOptions
from .mocks.selection import SourceOptions

if TYPE_CHECKING:
    from .io.point_files import PointFile

type Content = Literal["sample", "precision", "effective"]
type Tracer = str | int | tuple[str | int, str | int]


def load(path: PathLike) -> Covariance | lsscov.Inversion:
    """Open a result that its `save` method wrote, in this or any earlier release.

    Parameters
    ----------
    path : str or os.PathLike
        The .npz file.

    Returns
    -------
    Covariance or Inversion
        An object of the class that was saved, such as `Estimate`.
    """
    kind, fields = read_result(path)
    name = os.fspath(path)
    try:
        if kind in STORED_KINDS:
            return decode_covariance(fields)
        if kind == "inversion":
            from .inference.inversion import decode_inversion

            return decode_inversion(fields)
    except (KeyError, ValueError) as error:
        raise ValueError(f"{name} is corrupt ({error!r}). Save it again.") from error
    if kind == "checkpoint":
        raise ValueError(f"{name} is a checkpoint. Run its job again, and save the result.")
    raise ValueError(f"{name} holds a {kind!r}, which this lsscov does not know. Upgrade lsscov.")


def read_covariance(
    path: PathLike,
    n_mocks: int | None = None,
    *,
    exact: bool = False,
    **options: Unpack[ReadOptions],
) -> Covariance | Floats:
    """Read a covariance: a matrix, a list of elements, or the error columns of a table.

    The file is text, .npy, .npz, HDF5 or FITS, or from TreeCorr, SACC, twopoint, lsstypes, Euclid,
    CosmoCov or OneCovariance. Factors that lsscov recorded are divided out again, so that none can
    be applied twice.

    Parameters
    ----------
    path : str or os.PathLike
        The file.
    n_mocks : int, optional
        The number of mocks that the matrix was estimated from, if the file does not record it.
    exact : bool
        Whether a matrix whose origin the file does not record is known exactly, as an analytic
        one is.
    **options
        As for `read_mocks`; they choose the same bins. `key` also names the column of values in a
        list of elements that has several.

    Returns
    -------
    Covariance or ndarray, shape (n_bins, n_bins)
        An `Estimate` for a matrix from mocks, and a `Covariance` for an exact one. If neither the
        file nor the arguments give its origin, a plain array, which has no bins.
    """
    covariance, record = read_recorded_covariance(path, n_mocks, SourceOptions(**options))
    if exact and covariance.noise.n_mocks is not None:
        raise ValueError(
            f"{os.fspath(path)} is from {covariance.noise.n_mocks} mocks; drop exact=."
        )
    has_origin = exact or "noise" in record or covariance.noise.n_mocks is not None
    return covariance if has_origin else np.array(covariance.covariance)


def read_recorded_covariance(
    path: PathLike, n_mocks: int | None, options: SourceOptions
) -> tuple[Covariance, dict[str, str]]:
    """Return a file's covariance with its bins, and what lsscov recorded in it, if anything."""
    name = os.fspath(path)
    options = options.resolve_named_x([name])
    if detect_result_kind(name) is None:
        matrix, description, options = _read_matrix(name, options)
        values, record = as_finite_array(matrix.values, name, 2), matrix.record
        if values.shape[0] != values.shape[1]:
            raise ValueError(
                f"{name} has shape {values.shape}, and is not a square matrix, a flattened one, a "
                "list of elements with their diagonal, or a table with a named error column."
            )
        check_symmetric(values, name)
        count = {} if n_mocks is None else {"n_mocks": str(validate_integer(n_mocks, "n_mocks", 2))}
        if "content" not in record:  # another library may give the estimator without the count
            record = count | record if count or "n_mocks" in record else {}
        with translate_read_errors(name, "a covariance file"):
            bins = matrix.bins or Bins(n_bins=len(values))
            covariance = build_covariance(values, matrix.mean, bins, record)
    else:
        stored, description = load(name), "lsscov result"
        if not isinstance(stored, Covariance):
            raise ValueError(f"{name} holds {stored!r}, not a covariance; use lsscov.load.")
        covariance, record = stored, {"noise": stored.noise.name}
    recorded_count = covariance.noise.n_mocks
    if n_mocks is not None and n_mocks != recorded_count:
        origin = (
            "is not from mocks" if recorded_count is None else f"is from {recorded_count} mocks"
        )
        raise ValueError(f"{name} records that it {origin}; drop n_mocks=.")
    selection = options.select_from_vector(covariance.n_bins, name, covariance.bins)
    covariance = covariance.select(selection.flat_indices).with_bins(selection.bins)
    origin = "" if recorded_count is None else f", {recorded_count} mocks"
    report_interpretation(name, lambda: f"{description}{origin}; {selection.format_summary()}")
    return covariance, record


def _read_matrix(name: str, options: SourceOptions) -> tuple[Matrix, str, SourceOptions]:
    """Return the matrix without factors, how it was read, and the options that remain to apply."""
    with open_document(read_content(name), name, options.key) as document:
        own = read_own_matrix(document)
        stored = parse_covariance(document) if own is None else None
    if stored is None:
        assert own is not None
        return _remove_factors(own, name), f"lsscov {own.record['content']}", options
    matrix, table = _remove_factors(Matrix(stored.values, stored.record), name), stored.table
    if table is None or stored.flat_indices is None:
        return matrix, stored.description, options
    width, is_point_list = table.values.shape[1], table.schema and table.schema.series is not None
    if options.columns is None and not is_point_list:
        covered = list(dict.fromkeys((stored.flat_indices % width).tolist()))
        options = dataclasses.replace(options, columns=covered)
    selection = options.select_from_table(table)
    positions = np.full(table.values.size, -1)
    positions[stored.flat_indices] = np.arange(len(stored.flat_indices))
    indices, bins = positions[selection.flat_indices], selection.bins
    if options.columns is None:
        indices, bins = indices[indices >= 0], bins.take(np.flatnonzero(indices >= 0))
    if not 0 <= indices.min(initial=0) <= indices.max(initial=-1) < len(matrix.values):
        raise ValueError(f"{name} has no covariance for columns={options.columns!r}.")
    selected = Matrix(matrix.values[np.ix_(indices, indices)], matrix.record, bins)
    return selected, stored.description, SourceOptions()


def _remove_factors(matrix: Matrix, name: str) -> Matrix:
    applied, record = matrix.record.get("factors_applied", "none"), matrix.record
    if applied == "none":
        return matrix
    if record["content"].startswith("calibrated"):
        raise ValueError(
            f"{name} includes {applied}, so it cannot be cut or used for another. Use the "
            "covariance that was saved as .npz."
        )
    with translate_read_errors(name, "a covariance file"):
        factors = {k: float(v) for k, v in (entry.split(" = ") for entry in applied.split(", "))}
        if record["content"] == "effective covariance":
            values = matrix.values * (factors["hartlap"] / factors["m1_exact"])
        elif record["content"] == "precision" and record["n_bins"] == str(len(matrix.values)):
            values = factors["hartlap"] * Whitener(matrix.values, name).compute_inverse()
        else:
            raise ValueError(f"{name} includes {applied}, which cannot be divided out of it.")
    return dataclasses.replace(matrix, values=values)


def write_covariance(
    path: PathLike,
    covariance: Covariance | ArrayLike,
    *,
    matrix: Content = "sample",
    n_params: int | None = None,
    derivatives: ArrayLike | None = None,
    points: HasBins | Bins | None = None,
    like: PathLike | None = None,
    lsstypes: bool = False,
    tracers: Sequence[Tracer] | None = None,
    statistic: str | None = None,
    unit: str | None = None,
    trim: bool = False,
    keep_others: bool = False,
    overwrite: bool = False,
) -> int:
    """Write a covariance as text, .npy, HDF5 or .npz, or into a copy of a SACC or 2pt file.

    Parameters
    ----------
    path : str or os.PathLike
        The file to write, whose suffix chooses the format. It records the noise model, the bins
        and the factors that the matrix includes; a .npy file does so only if there are factors.
    covariance : Covariance or array_like, shape (n_bins, n_bins)
        The matrix, with no factor applied.
    matrix : {"sample", "precision", "effective"}
        What to write: the matrix itself; its inverse with Hartlap's factor; or the effective
        covariance for `n_params`, which a Gaussian likelihood can use as it is. A plain array
        allows only the first.
    n_params : int, optional
        The number of parameters, including nuisance parameters, for "effective".
    derivatives : array_like, shape (n_params, n_bins), optional
        The model's derivatives, in the order of `covariance`, instead of `n_params`. A regularised
        covariance needs them for "effective" and "precision", which then hold for that model alone.
    points : WPoints, Measurement or Bins, optional
        The rows of a plain array. A `Covariance` that has its own bins is aligned with them.
    like : str or os.PathLike, optional
        The SACC or 2pt FITS file to copy, or the lsstypes measurement that becomes the observable
        of an lsstypes covariance. Its points keep their order and cuts.
    lsstypes : bool
        Whether to write an lsstypes covariance, with an observable built from the bins.
    tracers : sequence, optional
        That file's name for each redshift bin; by default its tracers in natural order. For mocks
        from plain tables, a name or a pair of names for each block.
    statistic : str, optional
        That file's name for w(theta), if it has several.
    unit : str, optional
        The unit of x, if the bins do not have one.
    trim : bool
        Whether to omit that file's points that the covariance does not cover, instead of raising.
    keep_others : bool
        Whether to keep that file's other statistics, with their covariance and with their
        correlation coefficients to ours. By default they are omitted.
    overwrite : bool
        Whether to replace an existing file.

    Returns
    -------
    int
        The number of bins written.
    """
    check_writable(path, overwrite)
    has_origin = isinstance(covariance, Covariance)
    if not has_origin and matrix != "sample":
        raise ValueError(
            f"matrix={matrix!r} depends on the origin of the matrix; give an Estimate or a "
            "Covariance."
        )
    calibration: dict[str, str] = {}
    if isinstance(covariance, Covariance) and (like is not None or get_suffix(path) != ".npz"):
        if derivatives is not None and matrix != "sample":
            effective = covariance.effective_covariance(n_params, derivatives=derivatives).matrix
            n_params = len(np.atleast_2d(derivatives))
            if covariance.noise.needs_derivatives or matrix == "precision":
                calibration = _describe_calibration(covariance, matrix, n_params)
                covariance = Covariance.from_validated(
                    effective, covariance.mean, covariance.bins, NoiseModel()
                )
        elif covariance.noise.needs_derivatives:
            raise ValueError(
                "a regularised matrix alone gives errors that do not cover. Write an .npz, which "
                "keeps the calibration, or give matrix='effective' and derivatives=."
            )

    def build_content(selected: Covariance) -> Matrix:
        content = _build_matrix(selected, matrix, n_params, has_origin)
        if calibration and str(selected.n_bins) != calibration["n_bins"]:
            raise ValueError(
                f"like= keeps {selected.n_bins} of the {calibration['n_bins']} bins, but a "
                "calibration holds only for the bins of its derivatives. Cut both first."
            )
        return dataclasses.replace(content, record=calibration) if calibration else content

    described = _describe_covariance(covariance, points, unit)
    check_symmetric(described.covariance, "covariance")
    if like is not None and os.path.exists(path) and os.path.samefile(path, like):
        raise ValueError(
            f"{os.fspath(like)} is an input, so it cannot be the output. Choose another name."
        )
    if lsstypes or (like is not None and _is_lsstypes(like)):
        if get_suffix(path) not in (".h5", ".hdf5") or matrix == "precision":
            raise ValueError(
                f"an lsstypes file is a covariance, not its inverse, in .h5; not {path}."
            )
        kept = None
        if like is not None:
            kept, described = _align_with_template(described, like, trim)
        content = build_content(described)
        _write_lsstypes(path, content, like, kept, overwrite)
        return described.n_bins
    if like is None and get_suffix(path) == ".npz":
        if not has_origin or matrix != "sample":
            raise ValueError(
                f"an .npz holds an Estimate or a Covariance as it is; end {path} in .h5 or .txt."
            )
        described.save(path, overwrite=overwrite)
        return described.n_bins
    if like is None:
        write_matrix(path, build_content(described), overwrite)
        return described.n_bins

    from .io.point_files import PointFile

    if described.x is None or matrix == "precision":
        raise ValueError(
            "a SACC or 2pt file takes a covariance, not its inverse, and points are matched by "
            "angle: give points= with a plain matrix, or a covariance that has x."
        )
    file = PointFile(like)
    rows, indices = file.match_bins(described.bins, tracers, statistic, trim)
    # The file's cuts come first, so that any factor is that of the bins written.
    content = build_content(described.select(indices))
    values = content.values
    if keep_others:
        if described.noise.n_mocks is not None:
            raise ValueError(
                "no factor is right for a matrix that is only partly from mocks; drop keep_others."
            )
        rows, values = _add_other_statistics(file, rows, values)
    image = file.template.encode_copy(rows, values, content.record, os.fspath(path))
    with open_atomic(path, overwrite) as output:
        output.write(image)
    return len(rows)


def _is_lsstypes(path: PathLike) -> bool:
    name = os.fspath(path)
    with open_document(read_content(name), name) as document:
        return detect_format(document).name == "lsstypes"


def _align_with_template(
    covariance: Covariance, like: PathLike, trim: bool
) -> tuple[Indices, Covariance]:
    """Return the points of `like` that are written, and the covariance in their order."""
    bins = SourceOptions().select_from_table(read_table(like)).bins
    names = os.fspath(like), "the covariance"
    kept = np.arange(len(bins))
    if trim:
        kept = np.sort(align_bins(bins, covariance.bins, names, subset=True))
    elif len(bins) > covariance.n_bins:
        raise ValueError(
            f"{names[0]} has {len(bins)} points, and the covariance has {covariance.n_bins}. "
            "trim=True omits the points that were cut."
        )
    return kept, align_covariance(covariance, bins.take(kept), names[::-1], subset=True)


def _describe_calibration(covariance: Covariance, content: str, n_params: int) -> dict[str, str]:
    """Return the record of a matrix that is calibrated for one model's derivatives."""
    return {
        "content": f"calibrated {'precision' if content == 'precision' else 'covariance'}",
        "noise": covariance.noise.name,
        "n_mocks": str(covariance.noise.n_mocks),
        "n_bins": str(covariance.n_bins),
        "factors_applied": f"a calibration for one model of {n_params} parameters",
    }


def _write_lsstypes(
    path: PathLike, matrix: Matrix, like: PathLike | None, kept: Indices | None, overwrite: bool
) -> None:
    from .io.formats.lsstypes import encode_covariance, encode_covariance_like

    if like is None or kept is None:
        bins = matrix.bins or Bins(n_bins=len(matrix.values))
        image = encode_covariance(matrix.values, matrix.record, bins, matrix.mean)
    else:
        image = encode_covariance_like(matrix.values, matrix.record, os.fspath(like), kept)
    with open_atomic(path, overwrite) as output:
        output.write(image)


def _describe_covariance(
    covariance: Covariance | ArrayLike, points: HasBins | Bins | None, unit: str | None
) -> Covariance:
    """Return `covariance` with the bins that the other arguments give it."""
    bins = points.bins if isinstance(points, HasBins) else points
    if not isinstance(covariance, Covariance):
        covariance = Covariance(covariance)
    if bins is not None:
        if len(bins) != covariance.n_bins:
            raise ValueError(
                f"covariance has shape {covariance.covariance.shape}, and for these points must "
                f"be {(len(bins), len(bins))}."
            )
        aligned = align_covariance(covariance, bins, ("the covariance", "points"))
        covariance = aligned if bins.x is None else aligned.with_bins(bins)
    if unit is None:
        return covariance
    if covariance.unit not in (None, unit):
        raise ValueError(f"unit is {unit!r}, but the bins are known to be in {covariance.unit}.")
    return covariance.with_bins(covariance.bins.replace(units=np.full(covariance.n_bins, unit)))


def _build_matrix(
    covariance: Covariance, content: Content, n_params: int | None, has_origin: bool
) -> Matrix:
    fields = covariance.noise.encode() | {"n_bins": covariance.n_bins} if has_origin else {}
    title = "covariance" if covariance.noise.n_mocks is None else "sample covariance"
    values, factors = covariance.covariance, dict[str, float]()
    if content == "precision":
        values, title, factors = (
            covariance.precision(),
            "precision",
            {"hartlap": covariance.hartlap},
        )
    elif content == "effective" and n_params is not None:
        effective = covariance.effective_covariance(n_params)
        values, title, factors = effective.matrix, "effective covariance", effective.factors
        fields["n_params"] = n_params
    elif content != "sample":
        raise ValueError(
            f"matrix is {content!r}; use 'sample', 'precision', or 'effective' with n_params."
        )
    record = {"content": title} | {
        k: str(value) for k, value in fields.items() if value is not None
    }
    applied = ", ".join(f"{name} = {value!r}" for name, value in factors.items())
    record["factors_applied"] = applied or "none"
    return Matrix(values, record, covariance.bins, covariance.mean)


def _add_other_statistics(file: PointFile, rows: Indices, values: Floats) -> tuple[Indices, Floats]:
    """Add the file's other statistics to our block, keeping its cross-correlation coefficients."""
    stored = file.template.read_covariance()
    if stored is None or "n_mocks" in stored.record or len(stored.values) != len(file.series):
        raise ValueError(f"{file.path} has no analytic covariance to keep for its other points.")
    original = stored.values
    others = np.flatnonzero(~np.isin(file.statistics, file.statistics[rows]))
    scale = np.ones(len(original))
    scale[rows] = np.sqrt(values.diagonal() / original.diagonal()[rows])
    joint = original * np.outer(scale, scale)
    joint[np.ix_(rows, rows)] = values
    kept = np.union1d(rows, others)
    joint = joint[np.ix_(kept, kept)]
    try:
        Whitener(joint)
    except ValueError as error:
        raise IndefiniteError(
            f"with the cross-correlation coefficients of {file.path}, the joint covariance is not "
            "positive definite: ours differs too much from its own. Drop keep_others, and compute "
            "the joint covariance with one code."
        ) from error
    return kept, joint
