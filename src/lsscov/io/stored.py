"""lsscov's own files: an .npz of plain arrays, with a kind and a format version."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._typing import AnyArray, PathLike
from .files import open_atomic

FORMAT_VERSION = 2


def write_result(
    path: PathLike,
    kind: str,
    fields: Mapping[str, Any],
    overwrite: bool,
    partial: str | None = None,
) -> None:
    """Store the fields that are not None. Only an identical result is replaced by default."""
    arrays: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    with open_atomic(path, overwrite or _holds_same_result(path, kind, arrays), partial) as file:
        np.savez(file, kind=kind, format_version=FORMAT_VERSION, **arrays)


def read_result(path: PathLike) -> tuple[str, dict[str, AnyArray]]:
    """Return the kind of result in a file, and its fields."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(
                f"{name} is not an .npz. Save the result under a name that ends in .npz; "
                "read_covariance reads other matrices."
            )
        file.seek(0)
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                fields = dict(archive)
            kind, version = str(fields.pop("kind")), int(fields.pop("format_version"))
        except KeyError, TypeError:
            raise ValueError(
                f"{name} was not saved by lsscov: it lacks 'kind' and 'format_version'. For "
                "another matrix, use lsscov.Estimate(matrix, n_mocks=...)."
            ) from None
        except (
            ValueError,
            EOFError,
            RuntimeError,
            OSError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise ValueError(
                f"{name} is truncated, corrupt, or not an .npz saved by lsscov ({error}). "
                "Copy or save it again."
            ) from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {version}, and this lsscov reads up to "
            f"{FORMAT_VERSION}. Upgrade lsscov."
        )
    return kind, fields


def detect_result_kind(path: PathLike) -> str | None:
    """Return the kind of result in a file; None if it is not one of lsscov's."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return str(archive["kind"]) if "format_version" in archive else None
    except OSError, KeyError, ValueError, zipfile.BadZipFile:
        return None


def _holds_same_result(path: PathLike, kind: str, arrays: Mapping[str, Any]) -> bool:
    """Test whether `path` holds `arrays` to rounding, as when a script is run again."""
    if detect_result_kind(path) != kind:
        return False
    for name, stored in read_result(path)[1].items():
        new = np.asarray(arrays.get(name))
        if stored.dtype.kind == new.dtype.kind == "f" and stored.shape == new.shape:
            # A sum over mocks depends on the number of threads, in its last digits.
            scale = np.abs(new) + 1e-3 * np.nanmax(np.abs(new), initial=0)
            if name == "covariance":
                scale = np.sqrt(np.abs(np.outer(new.diagonal(), new.diagonal())))
            is_close = (np.abs(stored - new) <= 1e-11 * scale) | (np.isnan(stored) & np.isnan(new))
            if not (is_close | (stored == new)).all():
                return False
        elif not np.array_equal(stored, new):
            return False
    return True
