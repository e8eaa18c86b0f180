"""The format registry: which module of `formats` reads a file, decided from its content."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Protocol, cast

import numpy as np

from .._typing import PathLike
from .columns import Role
from .files import (
    Document,
    FileType,
    build_pickle_error,
    detect_file_type,
    open_fits,
    open_hdf5,
    read_content,
    read_head,
    translate_read_errors,
)
from .layout import find_layout
from .table import Table, TableCovariance


class FormatModule(Protocol):
    """The interface of every module of `formats`.

    A format with redshift distributions also has `read_distributions(document, tracers)`.
    """

    def is_match(self, document: Document) -> bool:
        """Return whether `document` has this format."""

    def read_table(self, document: Document) -> Table:
        """Return the measurements in `document`."""

    def read_covariance(self, document: Document) -> TableCovariance | None:
        """Return the covariance in `document`, if it has one."""


class Format(NamedTuple):
    """A format's name, its module in `formats`, and the containers in which it occurs."""

    name: str
    module_name: str
    file_types: tuple[FileType, ...]

    @functools.cache  # noqa: B019
    def import_module(self) -> FormatModule:
        """Import the format's module, on first use."""
        module = importlib.import_module(f"{__package__}.formats.{self.module_name}")
        return cast("FormatModule", module)


# The first match reads the file, so the generic formats come last.
FORMATS = (
    Format("lsstypes", "lsstypes", ("hdf5",)),
    Format("SACC", "sacc", ("fits", "hdf5")),
    Format("2pt FITS", "two_point", ("fits",)),
    Format("TreeCorr", "treecorr", ("text", "fits", "hdf5")),
    Format("Euclid", "euclid", ("fits",)),
    Format("pycorr or pypower", "cosmodesi", ("text",)),
    Format("nbodykit", "nbodykit", ("json",)),
    Format("array", "arrays", ("npy", "zip", "hdf5", "fits")),
    Format("text", "text", ("text",)),
)


@contextmanager
def open_document(content: bytes, name: str, key: str | None = None) -> Iterator[Document]:
    """Open the container of a file."""
    file_type, handle = detect_file_type(content), None
    with ExitStack() as stack:
        match file_type:
            case "pickle":
                raise build_pickle_error(name)
            case "text":
                handle = find_layout(content, name)
            case "fits":
                handle = stack.enter_context(open_fits(content, name))
            case "hdf5":
                # A link to another file resolves relative to this file's path. Memory is faster.
                has_links = b".h5" in content or b".hdf" in content
                is_on_disk = has_links and detect_file_type(read_head(name)) == "hdf5"
                handle = stack.enter_context(open_hdf5(name if is_on_disk else content, name))
        yield Document(name, content, file_type, handle, key)


def detect_format(document: Document) -> Format:
    """Return the first of `FORMATS` that matches. With a `key`, HDF5 is a plain container."""
    candidates = [entry for entry in FORMATS if document.file_type in entry.file_types]
    if document.key is not None and document.file_type == "hdf5":
        return candidates[-1]
    for entry in candidates:
        if entry.import_module().is_match(document):
            return entry
    raise ValueError(
        f"{document.name} is {document.file_type.upper()}, but in none of the formats "
        f"{[entry.name for entry in candidates]}. Export it as text."
    )


def read_table(path: PathLike, key: str | None = None) -> Table:
    """Read one file of any format. `key` names the array in a file that has several."""
    name = os.fspath(path)
    return parse_table(read_content(name), name, key)


def parse_table(content: bytes, name: str, key: str | None = None) -> Table:
    """Parse the `content` of the file `name`, as `read_table` does."""
    with open_document(content, name, key) as document:
        file_format = detect_format(document)
        table = file_format.import_module().read_table(document)
    if table.schema is not None and table.schema.count_column is not None:
        is_measurement = [info.role is Role.MEASUREMENT for info in table.schema.columns]
        is_empty = table.values[:, table.schema.count_column] == 0
        table.values[np.ix_(is_empty, is_measurement)] = np.nan
    return dataclasses.replace(table, format_name=file_format.name)


def parse_covariance(document: Document) -> TableCovariance:
    """Return the covariance in a file of any format."""
    file_format = detect_format(document)
    covariance = file_format.import_module().read_covariance(document)
    if covariance is None:
        raise ValueError(f"{document.name} is a {file_format.name} file with no covariance.")
    return dataclasses.replace(
        covariance, description=f"{file_format.name}, {covariance.description}"
    )


def is_array_file(path: str, key: str | None = None) -> bool:
    """Return whether a file is a plain container of arrays: no archive, and no library's format."""
    file_type = detect_file_type(read_head(path))
    if file_type == "zip":
        import zipfile

        with translate_read_errors(path, "a zip file"), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        return not path.lower().endswith(".zip") and all(name.endswith(".npy") for name in names)
    if file_type == "hdf5":
        from .formats.arrays import find_named_columns

        with open_hdf5(path, path) as file:
            document = Document(path, b"", file_type, file, key)
            return detect_format(document).name == "array" and not find_named_columns(document)
    return file_type == "npy"
