"""Where a backup's objects lie. An object appears whole or not at all, and is durable when `put` returns.

Every method blocks, and may be called from several threads.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from skidway.client._errors import InvalidArgumentError, SkidwayError
from skidway.wire.batch import Bytes

_S3 = "s3://"


class PlaceError(SkidwayError):
    """The folder or the store does not work, which may pass."""


class Place(Protocol):
    name: str

    def get(self, name: str, start: int = 0, end: int | None = None) -> Bytes | None:
        """None if there is no such object. A short one gives less than was asked for."""

    def put(self, name: str, pieces: Sequence[Bytes], *, replace: bool = False) -> bool:
        """False if the object exists and was not to be replaced."""

    def is_empty(self) -> bool: ...


def open_place(text: str, timeout: float) -> Place:
    if text.lower().startswith(_S3):
        return Bucket(text, timeout)
    if not text or "://" in text:
        raise InvalidArgumentError(f"{text!r} is no place for a backup: give a folder, or s3://BUCKET/PREFIX.")
    return Folder(text)


class Folder:
    """obstore's own folders do not sync, so a power cut could keep a manifest and lose its records."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._root = Path(path).expanduser().absolute()

    def get(self, name: str, start: int = 0, end: int | None = None) -> Bytes | None:
        with self._trying("read", name), suppress(FileNotFoundError), open(self._root / name, "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)
        return None

    def put(self, name: str, pieces: Sequence[Bytes], *, replace: bool = False) -> bool:
        path = self._root / name
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        with self._trying("write", name):
            _make_directory(path.parent)
            try:
                with open(partial, "xb") as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
                (os.replace if replace else os.link)(partial, path)
            except FileExistsError:
                return False
            finally:
                partial.unlink(missing_ok=True)
            _sync_directory(path.parent)
        return True

    def is_empty(self) -> bool:
        with self._trying("list", ""), suppress(FileNotFoundError):
            return all(name.startswith(".") or name == "lost+found" for name in os.listdir(self._root))
        return True

    @contextmanager
    def _trying(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PlaceError(f"Cannot {action} {Path(self.name, name)}: {error.strerror}.") from error


def _make_directory(path: Path) -> None:
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Bucket:
    """obstore takes the credentials, the region and the endpoint from the usual AWS_ variables."""

    def __init__(self, url: str, timeout: float) -> None:
        try:
            from obstore.store import S3Store
        except ImportError:
            raise InvalidArgumentError("S3 needs obstore: install Skidway with its extra, as in skidway[s3].") from None
        self.name = url.rstrip("/")
        bucket, _, prefix = self.name[len(_S3) :].partition("/")
        if not bucket:
            raise InvalidArgumentError(f"{url!r} names no bucket: write s3://BUCKET/PREFIX.")
        with self._trying("open", ""):
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                client_options={"allow_http": True, "timeout": timedelta(minutes=5)},
                retry_config={"retry_timeout": timedelta(seconds=timeout)},
            )

    def get(self, name: str, start: int = 0, end: int | None = None) -> Bytes | None:
        with self._trying("read", name), suppress(FileNotFoundError):
            if end is None:
                return memoryview(self._store.get(name).bytes())
            return memoryview(self._store.get_range(name, start=start, end=end))
        return None

    def put(self, name: str, pieces: Sequence[Bytes], *, replace: bool = False) -> bool:
        from obstore.exceptions import AlreadyExistsError

        data = b"".join(pieces)
        with self._trying("write", name):
            try:
                self._store.put(name, data, mode="overwrite" if replace else "create", use_multipart=False)
            except AlreadyExistsError:  # Perhaps from a try of this very call, whose answer was lost.
                return self.get(name) == data
        return True

    def is_empty(self) -> bool:
        with self._trying("list", ""):
            return not next(iter(self._store.list(chunk_size=1)), None)

    @contextmanager
    def _trying(self, action: str, name: str) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            cause = " ".join(str(error).partition("\n\nDebug source")[0].split())[:600]
            raise PlaceError(
                f"Cannot {action} {self.name}/{name}: {cause.rstrip('.')}. Check the bucket, AWS_ACCESS_KEY_ID, "
                "AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from error
