"""The three kinds of file that hold messages. Each is read once from end to end, and then message by message."""

import bz2
import io
import sqlite3
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lz4.frame
from mcap import records
from mcap.stream_reader import StreamReader, breakup_chunk
from rosbags.rosbag1 import Reader
from rosbags.rosbag1.reader import IndexData, decompressors

from ...errors import BadInput
from ..captures import MAX_CAPTURE_BYTES

MAX_CHUNK_BYTES = 2 * MAX_CAPTURE_BYTES
MAX_INFLATION = 200  # of a compressed file, beyond one chunk; recordings shrink by 2 to 10
MCAP_MAGIC, ZSTD_MAGIC = b"\x89MCAP0\r\n", b"\x28\xb5\x2f\xfd"
BLOCK_BYTES = 1 << 20

Place = tuple[int, int]  # of a message in its file


class Topic(NamedTuple):
    name: str
    type: str  # without `msg/`, as in sensor_msgs/Image
    encoding: str  # ros1, cdr, or one that we do not decode

    @classmethod
    def of(cls, name: str, type: str, encoding: str) -> "Topic":
        return cls(f"/{name.strip('/')}", type.replace("/msg/", "/"), encoding)


class Message(NamedTuple):
    topic: Topic
    arrival_ns: int  # by the recorder's clock
    place: Place
    data: bytes


def _inflate(compression: str, data: bytes) -> bytes:
    """The libraries' own calls would unpack a chunk of any size."""
    if compression == "zstd":
        data = zstd.ZstdFile(io.BytesIO(data)).read(MAX_CHUNK_BYTES + 1)
    elif compression == "lz4":
        data = lz4.frame.LZ4FrameDecompressor().decompress(data, MAX_CHUNK_BYTES + 1)
    elif compression == "bz2":
        data = bz2.BZ2Decompressor().decompress(data, MAX_CHUNK_BYTES + 1)
    elif compression not in ("", "none"):
        raise ValueError(f"the compression {compression!r} is not supported")
    if len(data) > MAX_CHUNK_BYTES:
        raise ValueError(f"a chunk is over the limit of {MAX_CHUNK_BYTES:,} bytes")
    return data


def _plain(data: bytes) -> bytes:
    """ROS 2 can compress each message. CDR itself starts with a zero."""
    return _inflate("zstd", data) if data.startswith(ZSTD_MAGIC) else data


class Container(ABC):
    repair: str  # the command that mends a damaged one

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self.topics: set[Topic] = set()  # that have messages, once the file has been scanned
        with self._damage():
            self._open(path)

    @contextmanager
    def _damage(self) -> Iterator[None]:
        """The parsers raise all sorts of errors for a damaged file. Those of the disk carry a number."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) and error.errno not in (None, 22):
                raise
            cause = str(error)[:200].rstrip(".") or type(error).__name__
            advice = f"If it is complete and no longer being written, try `{self.repair}`"
            raise BadInput(f"{self.name}: truncated or damaged ({cause}). {advice}") from error

    def scan(self, is_wanted: Callable[[Topic], bool]) -> Iterator[Message]:
        """In the order of the file."""
        with self._damage():
            yield from self._scan(is_wanted)

    def fetch(self, place: Place, arrival_ns: int) -> bytes:
        with self._damage():
            return self._fetch(place, arrival_ns)

    @abstractmethod
    def _open(self, path: Path) -> None: ...

    @abstractmethod
    def _scan(self, is_wanted: Callable[[Topic], bool]) -> Iterator[Message]: ...

    @abstractmethod
    def _fetch(self, place: Place, arrival_ns: int) -> bytes: ...

    @abstractmethod
    def close(self) -> None: ...


class Ros1Bag(Container):
    """rosbags searches its index from the start for each request, so it is given one with just what is wanted."""

    repair = "rosbag reindex"

    def _open(self, path: Path) -> None:
        self._reader = reader = Reader(path)
        reader.open()
        bounded = {function: partial(_inflate, name) for name, function in decompressors.items()}
        reader.chunks = {at: c._replace(decompressor=bounded[c.decompressor]) for at, c in reader.chunks.items()}
        if any(chunk.datasize > MAX_CHUNK_BYTES for chunk in reader.chunks.values()):
            raise ValueError(f"a chunk is over the limit of {MAX_CHUNK_BYTES:,} bytes")
        self._index = reader.indexes

    def _messages(self, entries: list[IndexData]) -> Iterator[tuple[Any, int, bytes]]:
        self._index = {}
        self._reader.indexes = {connection.id: entries for connection in self._reader.connections[:1]}
        return self._reader.messages(self._reader.connections[:1])

    def _scan(self, is_wanted: Callable[[Topic], bool]) -> Iterator[Message]:
        topics = {c.id: Topic.of(c.topic, c.msgtype, "ros1") for c in self._reader.connections if c.msgcount}
        self.topics.update(topics.values())
        entries = [entry for number, topic in topics.items() if is_wanted(topic) for entry in self._index[number]]
        entries.sort(key=lambda entry: entry[1:])
        for entry, (connection, arrival_ns, data) in zip(entries, self._messages(entries), strict=True):
            yield Message(topics[connection.id], arrival_ns, (entry.chunk_pos, entry.offset), data)

    def _fetch(self, place: Place, arrival_ns: int) -> bytes:
        return next(self._messages([IndexData(arrival_ns, *place)]))[2]

    def close(self) -> None:
        self._reader.close()


class Mcap(Container):
    """Needs no index: a place is the offset of a record, and a position in it if it is a chunk."""

    repair = "mcap recover"

    def _open(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(len(MCAP_MAGIC)) != MCAP_MAGIC:
                raise ValueError("it does not start like an MCAP file")
            file.seek(-len(MCAP_MAGIC), io.SEEK_END)
            if file.read() != MCAP_MAGIC:
                raise ValueError("its end is missing")
        self._file = path.open("rb")
        self._last: tuple[int, list[Any]] = (-1, [])

    def _records(self, offset: int) -> Iterator[tuple[int, list[Any]]]:
        self._file.seek(offset)
        reader = StreamReader(self._file, skip_magic=True, emit_chunks=True, record_size_limit=MAX_CHUNK_BYTES)
        for record in reader.records:
            if isinstance(record, records.Chunk):
                plain = replace(record, data=_inflate(record.compression, record.data), compression="")
                yield offset, breakup_chunk(plain, validate_crc=True)
            else:
                yield offset, [record]
            offset = self._file.tell()

    def _scan(self, is_wanted: Callable[[Topic], bool]) -> Iterator[Message]:
        types, topics = {0: "no schema"}, {}
        for offset, group in self._records(len(MCAP_MAGIC)):
            for position, record in enumerate(group):
                if isinstance(record, records.Schema):
                    types[record.id] = record.name
                elif isinstance(record, records.Channel):
                    topics[record.id] = Topic.of(record.topic, types[record.schema_id], record.message_encoding)
                elif isinstance(record, records.Message):
                    self.topics.add(topic := topics[record.channel_id])
                    if is_wanted(topic):
                        yield Message(topic, record.log_time, (offset, position), _plain(record.data))

    def _fetch(self, place: Place, arrival_ns: int) -> bytes:
        if self._last[0] != place[0]:
            self._last = next(self._records(place[0]))
        message = self._last[1][place[1]]
        if message.log_time != arrival_ns:
            raise ValueError("it has changed since it was opened")
        return _plain(message.data)

    def close(self) -> None:
        self._file.close()


class Sqlite(Container):
    repair = "sqlite3 FILE .recover"

    def _open(self, path: Path) -> None:
        self._database = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
        self._database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CHUNK_BYTES)
        tables = {name for (name,) in self._database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if not tables >= {"topics", "messages"}:
            raise ValueError("it lacks the tables of a ROS 2 bag")

    def _scan(self, is_wanted: Callable[[Topic], bool]) -> Iterator[Message]:
        rows = self._database.execute("SELECT id, name, type, serialization_format FROM topics")
        topics = {number: Topic.of(*rest) for number, *rest in rows}
        for row, number, arrival_ns in self._database.execute("SELECT rowid, topic_id, timestamp FROM messages"):
            self.topics.add(topic := topics[number])
            if is_wanted(topic):
                yield Message(topic, int(arrival_ns), (row, 0), self._fetch((row, 0), arrival_ns))

    def _fetch(self, place: Place, arrival_ns: int) -> bytes:
        query = "SELECT data FROM messages WHERE rowid = ? AND timestamp = ?"
        return _plain(self._database.execute(query, (place[0], arrival_ns)).fetchone()[0])

    def close(self) -> None:
        self._database.close()


def unpacked(path: Path, name: str, scratch: Path) -> Path:
    """A file that ROS 2 compressed as a whole is unpacked into the scratch folder."""
    if not name.lower().endswith(".zstd"):
        return path
    copy, limit = scratch / uuid.uuid4().hex, MAX_CHUNK_BYTES + MAX_INFLATION * path.stat().st_size
    try:
        with zstd.open(path) as packed, copy.open("wb") as plain:
            while block := packed.read(BLOCK_BYTES):
                if plain.tell() + plain.write(block) > limit:
                    raise BadInput(f"{name}: unpacks to over {MAX_INFLATION} times its size")
    except (zstd.ZstdError, EOFError) as error:
        raise BadInput(f"{name}: truncated or damaged ({error})") from error
    if path.parent == scratch:
        path.unlink()
    return copy


def open_container(path: Path, name: str) -> Container:
    kinds: dict[str, Callable[[Path, str], Container]] = {"bag": Ros1Bag, "mcap": Mcap, "db3": Sqlite}
    return kinds[name.lower().removesuffix(".zstd").rpartition(".")[2]](path, name)
