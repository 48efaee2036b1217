"""The `.json` beside an encoded file: its encoder, its sampling rate and its fingerprint."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

from ctrlr import limits
from ctrlr.errors import DataError, ModelError, readable_size
from ctrlr.features.encoder import Encoder, Vocabulary
from ctrlr.io.inputs import Input

VERSION = 1

_PACKED = (".gz", ".bz2", ".xz", ".zst")
_PIECES, _PIECE_BYTES = 128, 1 << 16


@dataclass(frozen=True)
class Encoded:
    """What `encode` wrote."""

    fielded: bool
    labelled: bool
    weighted: bool
    negatives_kept: float
    head_digest: str = ""  # of the start of its text, which outlasts packing
    file_digest: str = ""
    compression: str | None = None


@dataclass(frozen=True)
class Sidecar:
    encoder: Encoder
    data: Encoded

    def json_for(self, path: str) -> bytes:
        """The .json for these rows, now that they are written at `path`."""
        written = Input(path)
        data, (settings, arrays) = dataclasses.asdict(self.data), self.encoder.stored()
        data["head_digest"], data["file_digest"] = _fingerprint(written)
        data["compression"] = written.compression
        vocabulary = self.encoder.vocabulary
        document = {
            "format": "ctrlr-encoder",
            "version": VERSION,
            "checksum": _checksum(data, settings, arrays),
            "data": data,
            "encoder": settings,
            "vocabulary": None if vocabulary is None else vocabulary.tokens(),
        }
        return json.dumps(document, ensure_ascii=False, indent=1).encode() + b"\n"


def _fingerprint(source: Input) -> tuple[str, str]:
    """The head digest and the file digest. Up to 8 MiB the latter covers the whole file, and
    beyond that its size and evenly spaced pieces, so that it stays cheap."""
    assert source.path is not None and source.size is not None
    digest = hashlib.sha256(str(source.size).encode())
    span = max(source.size, _PIECES * _PIECE_BYTES) - _PIECE_BYTES
    with open(source.path, "rb") as file:
        for piece in range(_PIECES):
            file.seek(span * piece // (_PIECES - 1))
            digest.update(file.read(_PIECE_BYTES))
    return hashlib.sha256(source.head()[:_PIECE_BYTES]).hexdigest(), digest.hexdigest()


def find_sidecar(source: Input) -> Sidecar | None:
    """The input's own, checked against it. It is also found if the file was packed or unpacked."""
    if source.path is None or source.size is None:
        return None
    stem, suffix = os.path.splitext(source.path)
    others = [stem] if suffix in _PACKED else [source.path + packed for packed in _PACKED]
    owners = [source.path, os.path.realpath(source.path), *others]
    for owner in owners:
        if not is_sidecar(owner + ".json"):
            continue
        sidecar = load_sidecar(owner + ".json")
        head, whole = _fingerprint(source)
        repacked = owner in others or source.compression != sidecar.data.compression
        if head == sidecar.data.head_digest and (repacked or whole == sidecar.data.file_digest):
            return sidecar
        if owner not in others or not os.path.exists(owner):
            raise DataError(
                f"it no longer matches {owner}.json, which was written with it. Encode the log "
                "again, or remove the .json to read the file as plain LibSVM.",
                source.name,
            )
    return None


def is_sidecar(path: str) -> bool:
    """Other tools leave .json files beside data too. One that is cut short may be ours."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(1 << 12)
    cut = len(start) < 32 and not start.rstrip().endswith((b"}", b"]"))
    return cut or b"ctrlr-encoder" in start or b"head_digest" in start


def load_sidecar(path: str) -> Sidecar:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limits.ENCODER_BYTES:
            limit = readable_size(limits.ENCODER_BYTES)
            raise ModelError(f"{path}: an encoder file may hold {limit} at most.")
        content = file.read()
    try:
        return _parse(content)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def _parse(content: bytes) -> Sidecar:
    damaged = ModelError("this encoder file is damaged or was edited. Encode the log again.")
    try:
        document = json.loads(content)
        if document["format"] != "ctrlr-encoder":
            raise damaged
        if document["version"] > VERSION:
            raise ModelError("this encoder file is from a newer version of ctrlr. Upgrade ctrlr.")
        arrays = {}
        if document["vocabulary"] is not None:
            vocabulary = Vocabulary.of(document["vocabulary"])
            arrays = {"tokens": vocabulary.text, "token_ends": vocabulary.ends}
        sidecar = Sidecar(
            Encoder.from_stored(document["encoder"], arrays), Encoded(**document["data"])
        )
        if not 0 < sidecar.data.negatives_kept <= 1 or document["checksum"] != _checksum(
            document["data"], document["encoder"], arrays
        ):
            raise damaged
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged from None
    return sidecar


def _checksum(data: Any, settings: Any, arrays: dict[str, Any]) -> str:
    """Of what the file says, so that other line endings or indentation do no harm."""
    digest = hashlib.sha256(json.dumps([data, settings], sort_keys=True).encode())
    for array in arrays.values():
        digest.update(array.data)
    return digest.hexdigest()
