"""The supervisor: it opens the port, keeps the workers alive, and hands them each new model.

Java's HttpClient and `curl --http2` offer h2c, which a server may ignore (RFC 9110, 7.8). But
httptools stops after the head of such a request, so uvicorn would lose its body.

It scores no request itself, so reading, checking and compiling for a new model holds none up.
"""

import contextlib
import functools
import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import httptools
import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.supervisors import Multiprocess

from ctrlr.config.scoring import ServeOptions
from ctrlr.errors import CtrlrError, ModelError
from ctrlr.runtime import stores
from ctrlr.runtime.files import temporary_folder
from ctrlr.serving.app import TICK_SECONDS, App
from ctrlr.serving.monitoring import Recorder, workers_started
from ctrlr.serving.snapshots import publish

log = logging.getLogger(__name__)

_STORE_PAUSE_SECONDS, _RETRY_SECONDS = 2, 60


class Protocol(HttpToolsProtocol):
    """Parses such a request again without its offer. Other requests take no extra call."""

    def _should_upgrade(self) -> bool:
        return True  # uvicorn then starts no request for a head with an offer

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as offer:
                if self.scope["method"] == "CONNECT":  # it would stop the parser again
                    break
                data = self._head_without_offer() + data[offer.args[0] :]
            # After "Connection: close" the old one would skip all that follows.
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        return self.send_400_response("Invalid HTTP request received.")

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        fields = (b": ".join(field) for field in self.headers if field[0] != b"upgrade")
        return b"\r\n".join([start, *fields, b"", b""])


SETTINGS: dict[str, Any] = {
    "loop": "uvloop",
    "http": Protocol,
    "ws": "none",
    "interface": "asgi3",
    "log_level": "warning",
    "access_log": False,
    "proxy_headers": False,
    "server_header": False,
    "timeout_keep_alive": 75,  # past a load balancer's usual 60 s, so that it closes first
    "timeout_lame_duck": 1,  # to answer "connection: close" before closing a busy connection
    "timeout_graceful_shutdown": 10,
    "timeout_worker_healthcheck": 120,
}


def serve(path: str, options: ServeOptions, announce: Callable[[str, str], None]) -> None:
    """Until SIGTERM or Ctrl-C. `announce` gets the URL and the digest once all workers are warm."""
    with temporary_folder(options.temp_dir) as name:
        folder, workers = Path(name), options.workers
        state = Path(options.state or folder).absolute()
        watcher, app = _Watcher(path, folder, state), functools.partial(App, folder, state)
        with _listen(options.host, options.port) as listener:
            config = uvicorn.Config(app, factory=True, lifespan="on", workers=workers, **SETTINGS)
            supervisor, url = _Supervisor(config, [listener]), _url_of(listener)

            def watch() -> None:
                while workers_started(folder) < workers:
                    if supervisor.should_exit.wait(TICK_SECONDS):
                        return
                announce(url, watcher.digest)
                while not supervisor.should_exit.wait(watcher.pause):
                    watcher.look()

            threading.Thread(target=watch, daemon=True).start()
            supervisor.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        raise CtrlrError("A worker could not start.")


def _answers(worker: Any, timeout: float) -> bool:
    """uvicorn's own ping waits out the whole timeout for a worker that dies meanwhile."""
    pipe = worker.parent_conn
    pipe.send(b"ping")
    return pipe in wait([pipe, worker.process.sentinel], timeout) and pipe.recv() is not None


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        for worker in self.processes:
            vars(worker)["ping"] = functools.partial(_answers, worker)
        super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        for listener in self.sockets:  # or it would queue connections that nobody will take
            listener.close()
        super().terminate_all()


class _Watcher:
    """It polls, which also sees a link that is turned, and a change on a network drive."""

    def __init__(self, path: str, folder: Path, state: Path) -> None:
        self._path, self._folder, self._state = path, folder, state
        self._recorder = Recorder(folder, "supervisor")
        self.pause = _STORE_PAUSE_SECONDS if stores.is_remote(path) else TICK_SECONDS
        self._tried = self._seen = self._stamp()
        self._retry_at = math.inf
        self.digest, self._columns = publish(folder, state, path)

    def look(self) -> None:
        """Take a changed file once it has stayed the same between two looks."""
        before, self._seen = self._seen, self._stamp()
        is_due = self._seen != self._tried or time.monotonic() > self._retry_at
        if self._seen != before or not is_due:
            return
        self._tried, self._retry_at = self._seen, math.inf
        try:
            self._switch()
        except Exception as error:  # whatever the file holds, the next one must get its turn
            cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else error
            log.warning("%s The model %s stays.", cause, self.digest)
            self._recorder.count("swaps", "refused")
            if not isinstance(error, ModelError):  # a full disk or a lost network may mend
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        with contextlib.suppress(OSError):
            self._recorder.flush()

    def _switch(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)  # some systems sweep old temporary files
        digest, columns = publish(self._folder, self._state, self._path)
        if digest != self.digest:
            log.info("Switching to the model %s.", digest)
            self._recorder.count("swaps", "loaded")
        if added := [column for column in columns if column not in self._columns]:
            log.warning("the new model reads %s, which requests must now have.", ", ".join(added))
        self.digest, self._columns = digest, columns

    def _stamp(self) -> tuple[int | None, ...]:
        try:
            return stores.stamp(self._path)
        except OSError:
            return ()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        advice = "Choose another --host or --port."
        raise CtrlrError(f"Cannot listen on {host}, port {port}: {cause}. {advice}") from None


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
