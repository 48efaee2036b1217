"""The server's own copy of the model, which all workers map.

They never map the user's file: a `cp` onto it would change the pages that they score from.
A copy is named by its digest, and the link `current` says which one to serve.
"""

import contextlib
import datetime
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from ctrlr.errors import DataError, ModelError
from ctrlr.export.description import written_time
from ctrlr.features.encoder import Encoder
from ctrlr.inference.coefficients import frozen
from ctrlr.inference.feed import Feed
from ctrlr.inference.scorer import Scorer
from ctrlr.io.frames import as_table
from ctrlr.models.trained import TrainedModel
from ctrlr.persistence.container import require_file
from ctrlr.persistence.model_file import load_model, save_model
from ctrlr.runtime.files import writing_temporary
from ctrlr.runtime.stores import open_local
from ctrlr.serving.state import SharedState

_DIGEST_LETTERS = 16


class LiveModel(NamedTuple):
    digest: str
    scorer: Scorer
    classes: tuple[int, ...]


def current(folder: Path) -> str:
    return os.readlink(folder / "current")


def load(folder: Path, state: Path) -> LiveModel:
    while True:
        digest = current(folder)
        try:
            return _warm(load_model(folder / digest, mapped=True), digest, state)
        except ModelError:
            if current(folder) == digest:  # or it was replaced just now
                raise


def publish(folder: Path, state: Path, path: str) -> tuple[str, list[str]]:
    """Make it current, if it scores. Returns its digest and the columns that it reads.

    Scoring here also compiles what a new kind of model needs, so workers only load that code.
    """
    copy, link = folder / "incoming", folder / "next"
    try:
        digest = _copy(path, copy, str(folder.parent))
        model = load_model(copy, mapped=True)
        if not model.is_frozen:
            save_model(frozen(model), copy)
        model = load_model(copy, mapped=True)
        columns = _warm(model, digest).scorer.columns
        if model.encoder and model.encoder.options.recent:
            SharedState(state).adopt(model.encoder)
        copy.replace(folder / digest)
    except ModelError as error:
        raise ModelError(f"{path}: {str(error).removeprefix(f'{copy}: ')}") from None
    finally:
        copy.unlink(missing_ok=True)
    before = current(folder) if (folder / "current").is_symlink() else digest
    link.symlink_to(digest)
    link.replace(folder / "current")
    if before != digest:
        (folder / before).unlink(missing_ok=True)
    return digest, columns


def _copy(path: str, copy: Path, temp_dir: str) -> str:
    """Returns its digest."""
    require_file(path)
    digest = hashlib.sha256()
    with open_local(path) as source, writing_temporary(temp_dir), open(copy, "wb") as target:
        source.seek(0)
        while piece := source.read(1 << 20):
            digest.update(piece)
            target.write(piece)
    return digest.hexdigest()[:_DIGEST_LETTERS]


def _warm(model: TrainedModel, digest: str, state: Path | None = None) -> LiveModel:
    feed = None
    if model.encoder and model.encoder.options.recent:
        _rehearse_events(model.encoder)
        if state is not None:
            feed = Feed(model.encoder, (shared := SharedState(state)).counters, shared)
    scorer = Scorer(model, feed=feed)
    scorer.warm_up()
    return LiveModel(digest, scorer, model.classes)


def _rehearse_events(encoder: Encoder) -> None:
    """On counters of its own, so that the first real event compiles nothing."""
    options, row = encoder.options, {name: "1" for name in encoder.columns if name}
    row[options.time or ""] = written_time(encoder, datetime.datetime.now(datetime.UTC))
    with contextlib.suppress(DataError):
        Feed(encoder).observe(as_table([row, row | {options.label or "": 1}]))
