"""Cells as Arrow columns and files. Prices and sizes go from text to decimals directly, and are never rounded."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from polybus.recording.format import RecordingError
from polybus.recording.tables import Cells, Columns

try:
    import pyarrow as pa
    import pyarrow.parquet
except ImportError:
    raise RecordingError("Parquet and data frames need pyarrow: install polybus[research], or export CSV") from None

if TYPE_CHECKING:
    from polars import DataFrame

GROUP_ROWS = 100_000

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


class ArrowSink:
    """A file of row groups. One is converted and written in a thread while the next is gathered."""

    def __init__(self, writer: Any, columns: Columns) -> None:
        self.rows = 0
        self._writer, self._columns, self._group = writer, columns, TableBuilder(columns)
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._thread.submit(lambda: None)

    @classmethod
    def parquet(cls, path: Path, columns: Columns) -> Self:
        """Counters and times rise steadily, so their differences are smaller and quicker to write than a dictionary."""
        rising = {name: "DELTA_BINARY_PACKED" for name, kind in columns.items() if kind in ("integer", "time")}
        repeating = [name for name, kind in columns.items() if name not in rising and kind != "size"]
        options = {"compression": "zstd", "use_dictionary": repeating, "column_encoding": rising}
        return cls(pyarrow.parquet.ParquetWriter(path, schema(columns), **options), columns)

    @classmethod
    def ipc(cls, path: Path, columns: Columns) -> Self:
        """Arrow's own format, which another sink can `copy`."""
        return cls(pa.ipc.new_stream(str(path), schema(columns)), columns)

    def write(self, cells: Cells) -> None:
        self.rows += len(cells) // len(self._columns)
        self._group.add(cells)
        if self._group.rows >= GROUP_ROWS:
            self._end_group()

    def write_frame(self, frame: "DataFrame") -> None:
        self.rows += len(frame)
        self._writer.write_table(frame.to_arrow().cast(self._writer.schema))

    def copy(self, ipc_path: Path) -> None:
        with pa.memory_map(str(ipc_path)) as file:
            table = pa.ipc.open_stream(file).read_all()
            self.rows += len(table)
            if len(table):
                self._writer.write_table(table, GROUP_ROWS)

    def close(self) -> None:
        with closing(self._writer), self._thread:
            if self._group.rows:
                self._end_group()
            self._writing.result()

    def _end_group(self) -> None:
        group, self._group = self._group, TableBuilder(self._columns)
        self._writing.result()
        self._writing = self._thread.submit(lambda: self._writer.write_table(group.build()))
