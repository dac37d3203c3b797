"""The only way to the disk: paths that cannot leave the data folder, and files that cannot block.

A path is walked one name at a time from an open folder, and links are followed here rather than
by the kernel. So nothing outside is ever looked at, even if a link is swapped during the walk,
and no answer depends on what exists there. Errors show paths relative to the data folder.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from outboard_proto import errors

MAX_PATH_LENGTH = 4096
MAX_LINKS = 40  # as in Linux

# O_PATH, where it exists, passes through folders that may be entered but not listed.
_ENTER = os.O_DIRECTORY | getattr(os, "O_PATH", os.O_RDONLY)
_ERRORS: dict[int | None, type[errors.Error]] = {
    errno.ENOENT: errors.NotFound,
    errno.ENOTDIR: errors.NotFound,
    errno.EACCES: errors.PermissionDenied,
    errno.EPERM: errors.PermissionDenied,
    errno.ELOOP: errors.InvalidArgument,
    errno.ENAMETOOLONG: errors.InvalidArgument,
    errno.EMFILE: errors.ResourceExhausted,
    errno.ENFILE: errors.ResourceExhausted,
    errno.EIO: errors.DataLoss,
}


def quote(value: object) -> str:
    """Show a name or value from a client or a file: escaped, and of bounded length."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


class Escape(errors.PermissionDenied):
    """A path leads out of the data folder."""


class DataDir:
    def __init__(self, root: Path) -> None:
        self._root = Path(os.path.realpath(root))
        self._spellings = self._root, root.absolute()

    def relative(self, absolute: str) -> str | None:
        """An absolute path as seen from the data folder, if it starts there."""
        path = PurePosixPath(absolute)
        inside = (root for root in self._spellings if path.is_relative_to(root))
        return next((str(path.relative_to(root)) for root in inside), None)

    def exists(self, path: str) -> bool:
        try:
            with self._walk(path):
                return True
        except errors.NotFound:
            return False

    def is_folder(self, path: str) -> bool:
        with self._walk(path) as (_, _, status):
            return stat.S_ISDIR(status.st_mode)

    def names_in(self, path: str) -> list[str]:
        with (
            self._walk(path) as (folder, name, _),
            _descriptor(name, os.O_RDONLY | os.O_DIRECTORY, folder) as descriptor,
        ):
            return sorted(os.listdir(descriptor))  # noqa: PTH208 (Path takes no descriptor)

    def file(self, path: str) -> File:
        with self.open(path) as descriptor:
            status = os.fstat(descriptor)
        return File(self, path, status.st_size, _version(status))

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[int]:
        with self._walk(path) as (folder, name, status):
            # Checked before, since opening a device can have effects, and after, against a swap.
            _require_regular(path, status)
            with _descriptor(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, folder) as descriptor:
                _require_regular(path, os.fstat(descriptor))
                yield descriptor

    @contextlib.contextmanager
    def _walk(self, path: str) -> Iterator[tuple[int, str, os.stat_result]]:
        """Give the open folder that holds the path's end, and its name there, which is no link."""
        _check_spelling(path)
        folders: list[int] = []
        try:
            folders.append(os.open(self._root, _ENTER))
            name = self._descend(path, folders)
            yield folders[-1], name, os.lstat(name, dir_fd=folders[-1])
        except OSError as error:
            kind = _ERRORS.get(error.errno, errors.Unavailable)
            raise kind(f"cannot read {quote(path)} in the data folder: {error.strerror}") from None
        finally:
            for folder in folders:
                os.close(folder)

    def _descend(self, path: str, folders: list[int]) -> str:
        escape = Escape(f"{quote(path)} leads out of the server's data folder")
        pending, links = path.split("/")[::-1], 0
        while pending:
            name = pending.pop() or "."
            if name == ".":
                continue
            if name == "..":
                if len(folders) == 1:
                    raise escape
                os.close(folders.pop())
            elif stat.S_ISLNK(os.lstat(name, dir_fd=folders[-1]).st_mode):
                if (links := links + 1) > MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                target = os.readlink(name, dir_fd=folders[-1])
                if posixpath.isabs(target):
                    if (inside := self.relative(target)) is None:
                        raise escape
                    target = "../" * (len(folders) - 1) + inside
                pending += target.split("/")[::-1]
            elif pending:
                folders.append(os.open(name, _ENTER | os.O_NOFOLLOW, dir_fd=folders[-1]))
            else:
                return name
        return "."


@dataclass(frozen=True)
class File:
    """A regular file as it was when first seen. It holds no descriptor between reads."""

    data_dir: DataDir = field(compare=False)
    path: str = field(compare=False)
    size: int
    version: tuple[int, ...]

    def __str__(self) -> str:
        return quote(self.path)

    def damaged(self, reason: str) -> errors.DataLoss:
        return errors.DataLoss(f"{self} is damaged: {reason}")

    @contextlib.contextmanager
    def open(self) -> Iterator[int]:
        """Open it for `fill`. Leaving the block confirms that all reads saw the same file."""
        with self.data_dir.open(self.path) as descriptor:
            yield descriptor
            if _version(os.fstat(descriptor)) != self.version:
                raise errors.FailedPrecondition(
                    f"{self} has changed since the checkpoint was opened; open it again"
                )

    def fill(self, descriptor: int, offset: int, buffer: Any) -> None:
        """Fill a flat buffer of bytes. The GIL is released meanwhile."""
        rest = memoryview(buffer)
        while rest:
            count = os.preadv(descriptor, [rest], offset)
            if not count:
                raise self.damaged(f"it ends {len(rest)} bytes before the data being read does")
            rest, offset = rest[count:], offset + count

    def read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        with self.open() as descriptor:
            self.fill(descriptor, offset, buffer)
        return bytes(buffer)

    def read_all(self, limit: int) -> bytes:
        if self.size > limit:
            raise errors.ResourceExhausted(
                f"{self} has {self.size} bytes, but the limit for its kind of file is {limit}"
            )
        return self.read(0, self.size)

    def neighbour(self, name: str, *, from_root: bool = False) -> File:
        """The file that this one names. A name that leads outside is kept out of the error."""
        folder = "" if from_root else posixpath.dirname(self.path)
        with contextlib.suppress(Escape):
            if not posixpath.isabs(name):
                return self.data_dir.file(posixpath.join(folder, name))
        raise Escape(f"{self} names a path that is absolute or leads out of the data folder")


def _check_spelling(path: str) -> None:
    try:
        valid = len(path) <= MAX_PATH_LENGTH and b"\0" not in os.fsencode(path)
    except UnicodeEncodeError:
        valid = False
    if not valid:
        raise errors.InvalidArgument(
            f"{quote(path)} is not a path: one has at most {MAX_PATH_LENGTH} characters, "
            "all valid and none NUL"
        )
    if posixpath.isabs(path):
        raise Escape(f"{quote(path)} is absolute; give a path relative to the server's data folder")


@contextlib.contextmanager
def _descriptor(name: str, flags: int, folder: int) -> Iterator[int]:
    descriptor = os.open(name, flags | os.O_NOFOLLOW, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _require_regular(path: str, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise errors.InvalidArgument(f"{quote(path)} is not a regular file")


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
