"""Reading and writing the bytes of files: size limits, container types and atomic writes."""

import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedIOBase, BytesIO
from typing import IO, Any, BinaryIO, Literal

import numpy as np

from .._typing import AnyArray, PathLike
from .._utils.validation import import_optional

MAX_FILE_BYTES = 4 << 30
# The limit after decompression, which can multiply the size by 1000.
MAX_EXPANDED_BYTES = 1 << 30

type FileType = Literal["gzip", "zip", "npy", "hdf5", "fits", "pickle", "json", "text"]

_SIGNATURES: dict[bytes, FileType] = {
    b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x93NUMPY": "npy", b"\x89HDF\r\n": "hdf5",
    b"SIMPLE  =": "fits",
    **{bytes([0x80, protocol]): "pickle" for protocol in range(2, 6)},
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Document:
    """An open file, as every format module receives it.

    `handle` depends on `file_type`: an HDU list, an h5py file, the `Layout` of a text, or None.
    `key` names an array in a file that has several.
    """

    name: str
    content: bytes
    file_type: FileType
    handle: Any
    key: str | None


def detect_file_type(head: bytes) -> FileType:
    """Return the container type from the signature at the start of a file."""
    for signature, file_type in _SIGNATURES.items():
        if head.startswith(signature):
            return file_type
    if b"{" in head[:8] and re.match(rb'[^\w#]*\{\s*"', head[:64]):
        return "json"
    # HDF5 may start with a user block, whose size is 512 bytes times a power of 2.
    offset = 512
    while offset < len(head) and head[257:262] != b"ustar":
        if head.startswith(b"\x89HDF\r\n", offset):
            return "hdf5"
        offset *= 2
    return "text"


def read_head(path: str) -> bytes:
    """Return the first bytes of a regular file, or none for a pipe, which can be read once only."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(8200)


def read_content(path: str) -> bytes:
    """Return the content of a file, decompressed if it is gzip."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        check_size(path, size, MAX_FILE_BYTES)
        return decompress_gzip(file.read() if size else _read_with_limit(file, path), path)


def decompress_gzip(content: bytes, name: str) -> bytes:
    """Return `content`, decompressed if it has the gzip signature."""
    if not content.startswith(b"\x1f\x8b"):
        return content
    with translate_read_errors(name, "gzip"):
        inflater = zlib.decompressobj(31)
        start = inflater.decompress(content, 1 << 24)
        if inflater.eof and not inflater.unused_data:  # one gzip member of at most 16 MiB
            return start
        import gzip

        return _read_with_limit(gzip.GzipFile(fileobj=BytesIO(content)), name)


def check_size(name: str, size: int, limit: int) -> None:
    """Raise ValueError if `size` exceeds `limit`, both in bytes."""
    if size > limit:
        raise ValueError(
            f"{name} exceeds {limit >> 30} GiB, the limit for a file that is read into memory. "
            "Store large stacks as uncompressed .npy or as HDF5, which are streamed."
        )


def build_pickle_error(name: str) -> ValueError:
    """Return the error for a pickle, which could execute code when loaded."""
    return ValueError(
        f"{name} contains a pickle, which lsscov never loads. Export it as numbers: save_txt in "
        "pycorr and pypower, write to .h5 in lsstypes, or numpy.save of a float array."
    )


@contextmanager
def translate_read_errors(name: str, description: str) -> Iterator[None]:
    """Convert a library's exception for an invalid file to a ValueError that names the file."""
    try:
        yield
    except MemoryError, ImportError, FileNotFoundError, PermissionError:
        raise
    except Exception as error:
        if isinstance(error, ValueError) and name in str(error):
            raise
        if isinstance(error, LookupError | AttributeError):
            raise ValueError(
                f"{name} lacks an entry that lsscov expects in {description} ({error!r:.200}). "
                "Export its values as text."
            ) from error
        raise ValueError(
            f"{name} is truncated, corrupt, or not {description} that lsscov reads "
            f"({error!r:.200}). Copy or write it again."
        ) from error


def _read_with_limit(file: IO[bytes] | BufferedIOBase, name: str) -> bytes:
    buffer = BytesIO()
    while chunk := file.read(1 << 24):
        check_size(name, buffer.tell() + len(chunk), MAX_EXPANDED_BYTES)
        buffer.write(chunk)
    return buffer.getvalue()


def check_writable(path: PathLike, overwrite: bool) -> None:
    """Raise the errors of `open_atomic` before any computation starts."""
    name = os.fspath(path)
    directory = os.path.dirname(name) or "."
    if not os.path.isdir(directory):
        raise FileNotFoundError(
            f"cannot write {name}: there is no directory {directory}. Create it."
        )
    if os.path.exists(name) and not os.path.isfile(name):
        raise OSError(f"cannot write {name}: it is a directory or a device. Give a file name.")
    if os.path.exists(name) and not overwrite:
        raise FileExistsError(
            f"{name} exists. Choose another name, or replace it with overwrite=True."
        )


@contextmanager
def open_atomic(path: PathLike, overwrite: bool, partial: str | None = None) -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed to `path` once it is complete and synced.

    A caller that holds a lock may name the `partial` file, so that killed jobs leave only one.
    """
    check_writable(path, overwrite)
    target = os.path.realpath(path)
    if partial is None:
        partial = os.path.join(os.path.dirname(target), f".lsscov-{os.urandom(8).hex()}.partial")
    with suppress(FileNotFoundError):
        os.unlink(partial)
    try:
        with open(partial, "x+b") as file:
            with suppress(FileNotFoundError):
                os.chmod(partial, os.stat(target).st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


@contextmanager
def open_fits(content: bytes, name: str) -> Iterator[Any]:
    """Open an HDU list. Astropy's warnings about a truncated file are raised as errors."""
    fits = import_optional("astropy.io.fits", f"reading {name}")
    with translate_read_errors(name, "a FITS file"), warnings.catch_warnings():
        warnings.filterwarnings("error", "File may have been truncated|Error validating header")
        with fits.open(BytesIO(content), character_as_bytes=True) as hdus:
            yield hdus


@contextmanager
def open_hdf5(source: bytes | str, name: str) -> Iterator[Any]:
    """Open an h5py file from a path or from its content."""
    h5py = import_optional("h5py", f"reading {name}")
    with translate_read_errors(name, "an HDF5 file"):
        file = h5py.File(h5py.h5f.open_file_image(source) if isinstance(source, bytes) else source)
        with file:
            yield file


def read_fits_columns(hdu: Any) -> dict[str, AnyArray]:
    """Return the columns of a FITS table, with TSCAL and TZERO applied."""
    header = hdu.header
    keys = (
        f"{name}{index + 1}" for index in range(header["TFIELDS"]) for name in ("TSCAL", "TZERO")
    )
    is_raw = type(hdu).__name__ == "BinTableHDU" and not any(map(header.__contains__, keys))
    records = np.asarray(hdu.data) if is_raw else hdu.data
    return {name: np.asarray(records[name]) for name in records.dtype.names}


def check_virtual_sources(dataset: Any, name: str) -> None:
    """Raise if a virtual dataset's source is missing: HDF5 would return its fill value."""
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        path = os.path.join(os.path.dirname(name), source.file_name)
        if source.file_name != "." and not (os.path.isfile(path) and os.path.isfile(name)):
            raise FileNotFoundError(
                f"{name} has the virtual dataset {dataset.name!r}, whose source {path} does not "
                "exist. Keep both files in one directory, outside any archive."
            )


def read_dataset(file: Any, name: str) -> AnyArray:
    """Read a dataset, at a third of the cost of `file[name][()]`."""
    h5py = import_optional("h5py", "reading HDF5")
    dataset = h5py.h5d.open(file.id, name.encode())
    if dataset.get_offset() is None and dataset.get_create_plist().get_layout() == h5py.h5d.VIRTUAL:
        check_virtual_sources(file[name], file.filename)
    array = np.empty(dataset.shape, dataset.dtype)
    check_size(name, array.nbytes, MAX_EXPANDED_BYTES)
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array
