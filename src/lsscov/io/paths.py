"""Expansion of paths, globs, directories and archives into files."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

from .._kernels.ordering import compute_natural_key, list_matches
from .._typing import PathLike
from .files import (
    MAX_EXPANDED_BYTES,
    check_size,
    detect_file_type,
    read_head,
    translate_read_errors,
)

_WILDCARD = re.compile(r"[*?[]")


def expand_paths(patterns: Iterable[PathLike]) -> list[str]:
    """Return the files of paths, globs and directories, in natural order (2 before 10)."""
    entries = [os.fspath(pattern) for pattern in patterns]
    if len(entries) > 1 and not _WILDCARD.search("".join(entries)):
        return sorted(entries, key=compute_natural_key)
    files: list[str] = []
    for entry in entries:
        if len(entries) == 1 and os.path.isdir(entry):
            files += _list_directory(entry)
        elif _WILDCARD.search(entry) and not os.path.lexists(entry):
            files += _expand_glob(entry)
        else:
            files.append(entry)
    # The names in one directory are already sorted.
    return files if len(entries) == 1 else sorted(files, key=compute_natural_key)


def _list_directory(directory: str) -> list[str]:
    """Return the files of a directory, or the single file in each of its subdirectories."""
    paths = _expand_glob(os.path.join(glob.escape(directory), "*"))
    if not os.path.isdir(paths[0]):
        return paths
    inner = _expand_glob(os.path.join(glob.escape(directory), "*", "*"))
    if sorted(map(os.path.dirname, inner)) != sorted(paths):
        raise ValueError(
            f"{directory} has subdirectories, but not one file in each. Name the file with a "
            f"pattern such as {os.path.join(directory, '*', os.path.basename(inner[0]))!r}."
        )
    return inner


def _expand_glob(pattern: str) -> list[str]:
    directory, name = os.path.split(pattern)
    head, star, tail = name.partition("*")
    is_simple = star and not _WILDCARD.search(head + tail) and not name.startswith(".")
    if is_simple and os.path.isdir(directory or "."):
        # A third of the cost of glob. Listing the files is a tenth of the time of `estimate`.
        paths = list_matches(*map(os.fsencode, (os.path.join(directory, ""), head, tail)))
    else:
        paths = sorted(glob.glob(pattern, recursive=True), key=compute_natural_key)
    if not paths:
        raise FileNotFoundError(
            f"no file matches {pattern!r} (from the directory {os.getcwd()!r}). Check the pattern."
        )
    return paths


# Hidden files, macOS metadata, README and licence files.
_IGNORED_MEMBERS = re.compile(r"(^|/)(\.[^/.]|__MACOSX/|(readme|licen[cs]e)[^/]*$)", re.IGNORECASE)
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def is_archive(path: str) -> bool:
    """Return whether the content of `path` is a tar or zip archive."""
    head = read_head(path)
    if head.startswith(_COMPRESSION_SIGNATURES):
        import tarfile

        with translate_read_errors(path, "a compressed file"):
            return tarfile.is_tarfile(path)
    return detect_file_type(head) == "zip" or head[257:262] == b"ustar"


@dataclass(frozen=True)
class Archive:
    """The members whose paths match `pattern`, in which * also matches a slash."""

    path: str
    pattern: str = "*"

    def members(self) -> Generator[tuple[str, Callable[[], bytes]]]:
        """Yield each member's name and read function, which is valid until the next member."""
        matches, paths = re.compile(fnmatch.translate(self.pattern)).match, set[str]()
        with translate_read_errors(self.path, "an archive"):
            for inner, size, read in self._iterate_entries():
                inner = inner.removeprefix("./")
                if matches(inner) and not _IGNORED_MEMBERS.search(inner):
                    if (name := f"{self.path}/{inner}") in paths:
                        raise ValueError(
                            f"{name} is in the archive twice. Create the archive again."
                        )
                    paths.add(name)
                    check_size(name, size, MAX_EXPANDED_BYTES)
                    yield name, partial(self._read_member, read)
        if not paths:
            raise FileNotFoundError(f"no file in {self.path} matches {self.pattern!r}. Check it.")

    def _read_member(self, read: Callable[[], bytes]) -> bytes:
        with translate_read_errors(self.path, "an archive"):
            return read()

    def _iterate_entries(self) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
        import tarfile
        import zipfile

        if detect_file_type(read_head(self.path)) == "zip":
            with zipfile.ZipFile(self.path) as zipped:
                for entry in zipped.infolist():
                    if not entry.is_dir():
                        yield entry.filename, entry.file_size, partial(zipped.read, entry)
            return
        # stream=True keeps no list of the members.
        with tarfile.open(self.path, stream=True) as tar:  # type: ignore[call-overload]
            stream: IO[bytes] = tar.fileobj

            def read(member: tarfile.TarInfo) -> bytes:
                stream.seek(member.offset_data)
                content = stream.read(member.size)
                if len(content) < member.size:
                    raise EOFError(member.name)
                return content

            for member in tar:
                if member.isfile() and not member.issparse():
                    yield member.name, member.size, partial(read, member)
                elif not member.isdir():
                    yield member.name, 0, partial(self._reject_link, member.name)
            # tarfile accepts truncation between members, so check the end-of-archive block.
            stream.seek(tar.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("no end-of-archive mark")
            stream.read(1 << 22)  # a compressed stream's checksum comes after the padding

    def _reject_link(self, inner: str) -> bytes:
        raise ValueError(f"{self.path}/{inner} is a link or a device; archive the regular file.")


def find_archive(entry: str) -> Archive | None:
    """Return the archive in a path such as mocks.tar.gz/pk_*.txt, or None."""
    archive_path = entry
    while archive_path and not os.path.lexists(archive_path):
        archive_path = os.path.dirname(archive_path)
    if archive_path == entry or not os.path.isfile(archive_path) or not is_archive(archive_path):
        return None
    return Archive(archive_path, entry[len(archive_path) + 1 :])
