"""Cells as Arrow columns. Prices and sizes go from text to decimals directly, and are never rounded."""

from typing import Any

from polybus.recording.format import RecordingError
from polybus.recording.tables import Cells, Columns

try:
    import pyarrow as pa
    import pyarrow.parquet
except ImportError:
    raise RecordingError("Parquet and data frames need pyarrow: install polybus[research], or export CSV") from None

_TEXT = pa.string()
_PLAIN = {"text": _TEXT, "integer": pa.int64(), "flag": pa.bool_(), "time": pa.int64()}
_TYPES = _PLAIN | {
    "time": pa.timestamp("us", "UTC"),
    "price": pa.decimal128(7, 6),
    "size": pa.decimal128(24, 6),
    "decimal": pa.decimal128(38, 18),
}


def schema(columns: Columns) -> Any:
    return pa.schema([(name, _TYPES[kind]) for name, kind in columns.items()])


class TableBuilder:
    def __init__(self, columns: Columns) -> None:
        self.rows = 0
        self._columns = columns
        self._chunks: list[list[Any]] = [[] for _ in columns]

    def add(self, cells: Cells) -> None:
        width = len(self._columns)
        self.rows += len(cells) // width
        for index, (name, kind) in enumerate(self._columns.items()):
            try:
                self._chunks[index].append(pa.array(cells[index::width], _PLAIN.get(kind, _TEXT), from_pandas=False))
            except (ValueError, OverflowError) as error:
                raise _unfit(name, kind, error) from None

    def build(self) -> Any:
        arrays = []
        for chunks, (name, kind) in zip(self._chunks, self._columns.items(), strict=True):
            try:
                arrays.append(pa.chunked_array(chunks, _PLAIN.get(kind, _TEXT)).cast(_TYPES[kind]))
            except ValueError as error:
                raise _unfit(name, kind, error) from None
        return pa.table(arrays, schema=schema(self._columns))


def _unfit(name: str, kind: str, error: Exception) -> RecordingError:
    return RecordingError(f"a value of {name} is not {_TYPES[kind]}: {str(error)[:200]!a}")


def parquet_writer(path: object, columns: Columns) -> Any:
    """Counters and times rise steadily, so their differences are smaller and quicker to write than a dictionary."""
    rising = {name: "DELTA_BINARY_PACKED" for name, kind in columns.items() if kind in ("integer", "time")}
    return pyarrow.parquet.ParquetWriter(
        path,
        schema(columns),
        compression="zstd",
        use_dictionary=[name for name, kind in columns.items() if name not in rising and kind != "size"],
        column_encoding=rising,
    )
