"""Paths in object stores, through pyarrow.fs, which finds the credentials by itself.

A failure is an OSError, as for a local file, so callers word both alike.
"""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ctrlr.errors import UsageError

_SCHEMES = ("s3://", "gs://")
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_CONNECT_SECONDS, _SILENT_SECONDS = 10, 30
_UPLOAD_BYTES = 80 << 20  # under way at a time


def is_remote(path: str) -> bool:
    """Raises UsageError for an address with credentials, before any message can repeat it."""
    if not path.startswith(_SCHEMES):
        return False
    if not re.fullmatch(r"[\w.-]+", path.split("/")[2]):
        raise UsageError(
            f"An address must begin with a bucket's name, as in {path[:5]}bucket/logs. "
            "Credentials go in the environment."
        )
    return True


def locate(path: str) -> tuple[Any, str]:
    """The file system, and the path within it."""
    scheme, _, inner = path.partition("://")
    settings = tuple(each for each in os.environ.items() if each[0].startswith("AWS_"))
    return _file_system(scheme, inner.partition("/")[0], settings), inner.rstrip("/")


@functools.lru_cache(16)
def _file_system(scheme: str, bucket: str, settings: tuple[tuple[str, str], ...]) -> Any:
    from pyarrow import fs

    if scheme == "gs":
        return fs.GcsFileSystem()
    given = dict(settings)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region if endpoint else fs.resolve_s3_region(bucket),
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_SILENT_SECONDS,
        # Only then does a stream remember a failed part. Otherwise it completes without it.
        background_writes=True,
    )


@contextlib.contextmanager
def requesting(path: str) -> Iterator[None]:
    """Gives the library's errors a `strerror` that is fit to show."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such object", path) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        cause = re.sub(r"^When .*?: (?=AWS Error)|//[^/\s]*@", "", cause).rstrip(". ")
        for secret in filter(None, map(os.environ.get, _SECRETS)):
            cause = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "…", cause)
        raise OSError(errno.EIO, cause, path) from None


def _kind_of(path: str) -> str:
    """Of a remote path: `File`, `Directory` or `NotFound`."""
    with requesting(path):
        system, inner = locate(path)
        return str(system.get_file_info(inner).type.name)


def check_bucket(path: str) -> None:
    if _kind_of("/".join(path.split("/")[:3])) != "Directory":
        raise OSError(errno.EIO, "its bucket does not exist", path)


def listing(folder: str, recursive: bool) -> dict[str, int | None]:
    """The size of each object in a remote folder, and None for each folder. All pages are read."""
    from pyarrow import fs

    with requesting(folder):
        system, inner = locate(folder)
        found = system.get_file_info(fs.FileSelector(inner, True, recursive))
    return {folder[:5] + each.path: each.size if each.is_file else None for each in found}


def upload(file: str, path: str) -> None:
    """The object appears when its stream is closed, which it also is when it is dropped. So this
    runs on a thread, where no Ctrl-C can stop it half-way."""

    def send() -> None:
        import pyarrow as pa

        with requesting(path), pa.memory_map(file) as source:
            system, inner = locate(path)
            with system.open_output_stream(inner, compression=None) as stream:
                while piece := source.read_buffer(_UPLOAD_BYTES):
                    stream.write(piece)
                    stream.flush()  # or a slow link would leave the whole file in memory

    with ThreadPoolExecutor(1) as thread:
        thread.submit(send).result()


# The rest take local paths too.


def is_file(path: str) -> bool:
    return _kind_of(path) == "File" if is_remote(path) else os.path.isfile(path)


def is_folder(path: str) -> bool:
    return _kind_of(path) == "Directory" if is_remote(path) else os.path.isdir(path)


def stamp(path: str) -> tuple[int | None, ...]:
    """What changes when the file is written or replaced."""
    if not is_remote(path):
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    with requesting(path):
        system, inner = locate(path)
        info = system.get_file_info(inner)
    return info.size, info.mtime_ns


def remove(path: str) -> None:
    """If it is there."""
    if not is_remote(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    elif is_file(path):
        with requesting(path):
            system, inner = locate(path)
            system.delete_file(inner)
