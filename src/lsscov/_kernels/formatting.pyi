from .._typing import AnyArray, Floats

class RowFormat:
    is_supported: bool
    has_integer_field: bool
    def __init__(self, row_format: str, column_count: int) -> None: ...
    def format_rows(self, bits: AnyArray, is_integer: bool) -> bytearray: ...

class FieldParser:
    def __init__(
        self,
        delimiter: int,
        comment: int,
        column_mask: bytes,
        allows_extra_fields: bool,
        fill_value: float,
    ) -> None: ...
    def parse_block(self, text: bytes, start: int, stop: int, max_rows: int) -> Floats | None: ...
