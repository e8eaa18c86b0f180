from enum import IntEnum

from .._typing import AnyArray, Floats, Indices

class Dialect:
    separator: bytes
    def __init__(
        self, separator: bytes, comments: bytes, decimal_mark: bytes = b".", lenient: bool = False
    ) -> None: ...
    def enable_complex(self, imaginary_columns: list[int]) -> Dialect: ...

class Ending(IntEnum):
    COMPLETE = 0
    UNCERTAIN = 1
    TRUNCATED = 2

class TextBatchParser:
    def __init__(
        self,
        dialect: Dialect,
        prefix: bytes,
        header_lines: int,
        names: bytes,
        marker: bytes | None,
        has_blocks: bool,
        shape: tuple[int, ...],
        flat_indices: Indices,
        check_indices: Indices,
        expected: Floats,
        tolerances: Floats,
        count_indices: Indices,
    ) -> None: ...
    def read_texts(self, texts: list[bytes], out: Floats, endings: AnyArray) -> None: ...
    def read_files(
        self, paths: bytes, out: Floats, endings: AnyArray, buffer_size: int
    ) -> None: ...

def skip_lines(text: bytes, start: int, count: int) -> int: ...
def inspect_row(text: bytes, start: int, dialect: Dialect, n_parsed: int) -> tuple[int, int]: ...
def parse_block(
    text: bytes,
    start: int,
    stop: int,
    dialect: Dialect,
    width: int,
    column_mask: bytes | None,
    max_rows: int,
) -> Floats | int: ...
def classify_ending(text: bytes, body: int, dialect: Dialect) -> Ending: ...
