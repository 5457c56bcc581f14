"""Reads the lines that a file has gained, and notices when it has become another file.

A file is known by its bytes and not by its inode or size: it is the same while its first and its latest line are where
they were. So a copy that rsync puts in its place is read on, and a new log that overwrites it is read from the start.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from mfu_monitor.report.lines import MAX_LINE_LENGTH, parse_object
from mfu_monitor.report.live.skim import skimmed

UNSKIMMED_BYTES = 4 * 2**20  # at the end of the file, which is more than the steps that the view keeps
_SKIMMED_AT_ONCE = 2**19
_BYTES_COMPARED = 4096  # of each of the two lines


class Tail:
    def __init__(self) -> None:
        self._offset = 0  # up to which the lines have been handed out
        self._size = 0  # at the last look
        self._first = self._latest = b""

    def continues_in(self, file: BinaryIO) -> bool:
        first, latest = self._first, self._latest[-_BYTES_COMPARED:]
        return _has(file, 0, first) and _has(file, self._offset - len(latest), latest)

    def new_lines(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        """A torn last line waits for its end. An over-long one comes in pieces, which no parser will accept."""
        if size == self._size:
            return
        while size - self._offset > UNSKIMMED_BYTES:
            if not (old := list(self._whole_lines(file, self._offset + _SKIMMED_AT_ONCE))):
                break
            yield from skimmed(old)
        yield from self._whole_lines(file, size)
        self._size = size

    def _whole_lines(self, file: BinaryIO, end: int) -> Iterator[bytes]:
        file.seek(self._offset)
        while self._offset < end:
            line = file.readline(MAX_LINE_LENGTH)
            if not line.endswith(b"\n") and self._may_be_torn(line):
                return
            if not self._offset:
                self._first = line[:_BYTES_COMPARED]
            self._offset += len(line)
            self._latest = line
            yield line

    def _may_be_torn(self, line: bytes) -> bool:
        if len(line) >= MAX_LINE_LENGTH:
            return False
        if line and not self._offset and not line.startswith(b"{"):  # no header begins so
            return False
        return parse_object(line.decode(errors="replace")) is None  # an editor may drop the last newline


def _has(file: BinaryIO, offset: int, expected: bytes) -> bool:
    file.seek(offset)
    return file.read(len(expected)) == expected
