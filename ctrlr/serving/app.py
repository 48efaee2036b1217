"""One worker: an ASGI application that scores on its event loop, with no thread between."""

import asyncio
import codecs
import contextlib
import gc
import hashlib
import logging
import multiprocessing
import operator
import shutil
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ctrlr import limits
from ctrlr.errors import DataError, ModelError, readable_size
from ctrlr.inference.feed import Feed
from ctrlr.inference.requests import without_flags
from ctrlr.inference.scorer import Scorer
from ctrlr.io.frames import as_table
from ctrlr.serving import snapshots
from ctrlr.serving.monitoring import Recorder, metrics_app

log = logging.getLogger(__name__)

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

TICK_SECONDS = 0.1
_SHAPES = 'Send {"rows": [...]}, or {"context": {...}, "candidates": [...]}.'
_EVENTS_SHAPE = 'Send {"rows": [...]}: impressions, each with its time and label.'
_POST, _GET = ("POST",), ("GET", "HEAD")
_METHODS = {"/score": _POST, "/events": _POST, "/health": _GET, "/metrics": _GET}
_JSON = b"content-type", b"application/json"
_encode = msgspec.json.Encoder().encode


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Request(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    rows: list[Any] | None = None
    context: dict[str, Any] | None = None
    candidates: list[Any] | None = None
    top: Annotated[int, msgspec.Meta(ge=1)] | None = None


class _Events(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    rows: list[dict[str, Any]]


class _OneRow(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    rows: tuple[dict[str, Any]]
    context: None = None
    candidates: None = None


_decode = msgspec.json.Decoder(_Request).decode
_decode_events = msgspec.json.Decoder(_Events).decode
_decode_one = msgspec.json.Decoder(_OneRow).decode


def scores_for(bodies: list[bytes], scorer: Scorer) -> list[Message | Exception]:
    """For each body its scores, or why it has none. Requests of one row are scored together."""
    if len(bodies) > 1:
        with contextlib.suppress(msgspec.DecodeError, DataError, UnicodeError, RecursionError):
            if scores := scorer.plain_scores([_decode_one(body).rows[0] for body in bodies]):
                return [{"scores": [score]} for score in scores]
    outcomes: list[Message | Exception] = []
    for body in bodies:
        try:
            outcomes.append(_alone(body, scorer))
        except Exception as error:
            outcomes.append(error)
    return outcomes


def _decoded(body: bytes, decode: Callable[[bytes], Any], shape: str) -> Any:
    try:
        return decode(body.removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError as error:
        raise Refusal(400, f"{error}. {shape}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        raise Refusal(400, f"The body is not valid JSON in UTF-8: {cause}.") from None


def _observed(body: bytes, feed: Feed) -> Message:
    rows = _decoded(body, _decode_events, _EVENTS_SHAPE).rows
    if not feed.takes_events:
        raise Refusal(409, "The model was trained without --live, so it takes no events.")
    try:
        digest = int.from_bytes(hashlib.sha256(body).digest()[:7])
        return {"received": len(rows), "new": feed.observe(as_table(rows), digest) if rows else 0}
    except DataError as error:
        raise Refusal(422, without_flags(str(error)).replace("the table", "rows", 1)) from None
    except RecursionError:
        raise Refusal(422, "A value is nested too deeply.") from None


def _alone(body: bytes, scorer: Scorer) -> Message:
    request = _decoded(body, _decode, _SHAPES)
    rows, context = request.rows, request.context
    if rows is None and request.candidates is not None:
        rows, context = request.candidates, context or {}
    elif rows is None or context is not None or request.candidates is not None:
        raise Refusal(400, _SHAPES)
    if len(rows) > limits.REQUEST_ROWS:
        most = f"{limits.REQUEST_ROWS:,} rows or candidates"
        raise Refusal(413, f"A request may have {most}, and this has {len(rows):,}.")
    room = limits.REPEATED_CONTEXT_BYTES  # some models and values need a copy for each candidate
    try:
        if context and len(body) * len(rows) > room and len(_encode(context)) * len(rows) > room:
            most = readable_size(room)
            raise Refusal(413, f"The context's size times the candidates may be {most} at most.")
        if request.top is None:
            return {"scores": scorer.listed(context, rows)}
        if scorer.multiclass:
            raise Refusal(400, "top needs one score for each row, and this model has classes.")
        scores = scorer.rank(context, rows)
        best = scorer.order_of(scores)[: min(request.top, len(rows))]
        return {"scores": scorer.as_list(scores[best]), "indices": best.tolist()}
    except DataError as error:
        raise Refusal(422, str(error)) from None
    except RecursionError:
        raise Refusal(422, "A value is nested too deeply.") from None


class App:
    """A worker takes no connection until it is made, so whatever answers is warm."""

    def __init__(self, folder: Path, state: Path) -> None:
        self._folder, self._state, self._model = folder, state, snapshots.load(folder, state)
        self._recorder = Recorder(folder, "worker")
        self._loop = asyncio.get_running_loop()
        self._requests: list[bytes] = []
        self._answers: list[asyncio.Future[bytes]] = []
        gc.freeze()  # or a full collection would hold a request up to walk all of numba
        gc.set_threshold(20_000)  # past what the open requests hold

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        status, headers, path = 200, [_JSON], scope["path"]
        try:
            if path not in _METHODS:
                raise Refusal(404, f"The paths are {', '.join(_METHODS)}.")
            if scope["method"] not in _METHODS[path]:
                headers.append((b"allow", ", ".join(_METHODS[path]).encode()))
                raise Refusal(405, f"{path} takes {_METHODS[path][0]}.")
            if path == "/score":
                message = await receive()
                whole = message.get("more_body") is False
                request = message["body"] if whole else await _whole_body(message, receive)
                body = await self._queued(request)
            elif path == "/events":
                request = await _whole_body(await receive(), receive)
                body = _encode(counts := _observed(request, self._model.scorer.feed))
                self._recorder.count("events", "new", counts["new"])
                self._recorder.count("events", "known", max(counts["received"] - counts["new"], 0))
            elif path == "/health":
                health: Message = {"status": "ok", "model": self._model.digest}
                if feed := self._model.scorer.feed.status():
                    health |= {"feed": "stale" if feed.is_stale else "fresh"}
                    health |= {"seconds_since_event": feed.idle_seconds}
                body = _encode(health)
            else:
                self._flush()
                # The library would fail on a header that is not UTF-8.
                scope["headers"] = [each for each in scope["headers"] if each[1].isascii()]
                await metrics_app(self._folder, self._model)(scope, receive, send)
                return None
        except Refusal as refusal:
            status, body = refusal.status, _encode({"error": str(refusal)})
            self._recorder.count("errors", str(status))
        except ConnectionError:
            return None
        except Exception:
            self._recorder.count("errors", "500")
            raise
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        return await send({"type": "http.response.body", "body": body})

    def _queued(self, request: bytes) -> asyncio.Future[bytes]:
        """Requests that came in one turn of the loop are scored back to back, while that code is
        in the processor's cache. None waits for a later one."""
        if not self._requests:
            self._loop.call_soon(self._score_queue, time.perf_counter())
        self._requests.append(request)
        self._answers.append(answer := self._loop.create_future())
        return answer

    def _score_queue(self, start: float) -> None:
        requests, answers, self._requests, self._answers = self._requests, self._answers, [], []
        (digest, scorer, classes), recorder = self._model, self._recorder
        scored = 0
        for answer, scores in zip(answers, scores_for(requests, scorer), strict=True):
            if answer.cancelled():
                continue
            if isinstance(scores, Exception):
                answer.set_exception(scores)
                continue
            scores["model"] = digest
            if classes:
                scores["classes"] = classes
            elif scorer.outputs:
                recorder.scores += map(operator.itemgetter(scorer.outputs[0]), scores["scores"])
            else:
                recorder.scores += scores["scores"]
            answer.set_result(_encode(scores))
            scored += 1
        recorder.seconds += [time.perf_counter() - start] * scored

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        chores = asyncio.create_task(self._do_chores())
        await send({"type": "lifespan.startup.complete"})
        await receive()
        chores.cancel()
        self._flush()
        await send({"type": "lifespan.shutdown.complete"})

    async def _do_chores(self) -> None:
        supervisor = multiprocessing.parent_process()
        tried = self._model.digest
        while supervisor is None or supervisor.is_alive():
            self._flush()
            try:
                if (wanted := snapshots.current(self._folder)) != tried:
                    tried = wanted
                    model = await asyncio.to_thread(snapshots.load, self._folder, self._state)
                    self._flush()
                    self._model, tried = model, model.digest
            except FileNotFoundError:
                pass  # the folder was removed, which the supervisor reports
            except (ModelError, OSError, MemoryError) as error:
                log.warning("a worker keeps the model %s: %s", self._model.digest, error)
            await asyncio.sleep(TICK_SECONDS)
        # The supervisor was killed, so nothing else will free the port and the folder.
        shutil.rmtree(self._folder, ignore_errors=True)
        signal.raise_signal(signal.SIGTERM)

    def _flush(self) -> None:
        with contextlib.suppress(OSError):  # a full disk may stop the metrics, but not the scores
            self._recorder.flush(self._model)


async def _whole_body(message: Message, receive: Receive) -> bytes:
    """A body that comes in pieces, of which `message` is the first."""
    body = bytearray()
    while message["type"] == "http.request":
        body += message["body"]
        if len(body) > limits.REQUEST_BYTES:
            raise Refusal(413, f"A body may be {readable_size(limits.REQUEST_BYTES)} at most.")
        if not message["more_body"]:
            return bytes(body)
        message = await receive()
    raise ConnectionError
