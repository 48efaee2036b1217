"""`ctrlr serve`, as a process that is asked over HTTP."""

import contextlib
import gzip
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.exposition import choose_encoder
from prometheus_client.openmetrics import parser as openmetrics

import ctrlr as api
from ctrlr import limits
from ctrlr.cli.main import run
from ctrlr.inference.scorer import Scorer
from ctrlr.persistence.model_file import load_model
from ctrlr.serving.app import scores_for
from tests.s3 import s3  # noqa: F401
from tests.serving.cases import as_text, random_rows, train
from tests.serving.client import Server, digest_of, wait_until

ROWS = [as_text(row) for row in random_rows(20, 0)]
ROW = ROWS[0]
BODY = json.dumps({"rows": [ROW]})
OFFER = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with contextlib.chdir(folder):
        for name in ("linear", "sampled"):
            train(lambda *line: run(list(map(str, line))), name, path=name)
        api.load("sampled").export("export.ctrlr")
    return folder / "linear", folder / "export.ctrlr"


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), models[0]) as started:
        yield started


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) == 0


def test_health_and_scores_name_the_model(server, models):
    digest = digest_of(models[0])
    assert json.loads(server.ask("GET", "/health")[1]) == {"status": "ok", "model": digest}
    assert server.score({"rows": []}) == {"scores": [], "model": digest}
    assert server.score(b'\xef\xbb\xbf{"context": {}, "candidates": []}')["scores"] == []


def test_top_gives_the_best_with_their_places(server):
    scores = server.score({"rows": ROWS})["scores"]
    best = server.score({"rows": ROWS, "top": 3})
    assert best["scores"] == sorted(scores, reverse=True)[:3]
    assert [scores[place] for place in best["indices"]] == best["scores"]
    assert server.ask("POST", "/events", BODY)[0] == 409


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"rows": [', 400, "not valid JSON"),
        (b'{"rows": [{"site": "caf\xe9"}]}', 400, "UTF-8"),
        pytest.param(b'{"rows": ' + b"[" * 100_000, 400, "not valid JSON", id="deep"),
        ({"rows": [], "id": 7}, 400, "unknown field `id`"),
        ({"rows": [ROW], "top": 0}, 400, "$.top"),
        ([ROW], 400, '{"rows": [...]}'),
        (ROW, 400, '{"rows": [...]}'),
        ({"rows": ROW}, 400, "$.rows"),
        ({"rows": [ROW], "context": ROW}, 400, "candidates"),
        ({"context": ROW}, 400, "candidates"),
        ({"rows": [ROW, 7]}, 422, "rows[1]"),
        ({"rows": [ROW, ROW | {"price": "cheap"}]}, 422, "rows[1] 'cheap' 'price'"),
        ({"rows": [{"site": "news"}]}, 422, "rows[0] no column"),
        ({"context": ROW, "candidates": [{}, {"ad": [[1]]}]}, 422, "candidates[1] 'ad'"),
        ({"rows": [{}] * (limits.REQUEST_ROWS + 1)}, 413, "10,000"),
        ({"rows": ["x" * limits.REQUEST_BYTES]}, 413, "8 MiB"),
        ({"context": ROW | {"ad": "x" * 9000}, "candidates": [{}] * 9000}, 413, "32 MiB"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, body, status, words):
    counter = f"ctrlr_errors_total {status}"
    before = server.metrics()[counter]
    message = server.score(body, status)["error"]
    assert all(word in message for word in words.split()), message
    assert server.metrics()[counter] == before + 1
    assert len(server.score({"rows": [ROW]})["scores"]) == 1


def test_other_paths_and_methods_are_refused(server):
    assert [server.ask("GET", path)[0] for path in ("/", "/score")] == [404, 405]


def exchange(server, text, piece=1 << 20):
    """All that the server answers until it closes the connection."""
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for start in range(0, len(text), piece):
            connection.sendall(text[start : start + piece].encode())
        return b"".join(iter(lambda: connection.recv(1 << 16), b"")).decode()


@pytest.mark.parametrize("piece", [1, 100, 1 << 20])
@pytest.mark.parametrize(
    "rest",
    [
        f"Content-Length: {len(BODY)}\r\n\r\n{BODY}",
        f"Expect: 100-continue\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}",
        f"Transfer-Encoding: chunked\r\n\r\n{len(BODY):x}\r\n{BODY}\r\n0\r\n\r\n",
    ],
    ids=["length", "continue", "chunked"],
)
def test_an_offer_to_upgrade_is_ignored(server, rest, piece):
    heads = [OFFER, "", OFFER, OFFER + "Connection: close\r\n"]
    requests = "".join(f"POST /score HTTP/1.1\r\nHost: a\r\n{head}{rest}" for head in heads)
    answers = exchange(server, f"GET /health HTTP/1.1\r\n{OFFER}\r\n{requests}", piece)
    health, *scores = map(json.loads, re.findall("{.*?}", answers))
    assert (health["status"], scores) == ("ok", [server.score(BODY.encode())] * len(heads))
    assert "upgrade" not in server.log


@pytest.mark.parametrize(
    "text",
    [
        "CONNECT 127.0.0.1:PORT HTTP/1.1\r\n\r\n",
        f"POST /score HTTP/1.1\r\n{OFFER}Transfer-Encoding: chunked\r\n\r\nno size\r\n",
        "no request\r\n\r\n",
    ],
)
def test_what_is_no_request_is_refused(server, text):
    assert exchange(server, text.replace("PORT", str(server.port))).startswith("HTTP/1.1 400")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_may_ask_for_http2(server):
    url = f"http://127.0.0.1:{server.port}/score"
    answer = subprocess.check_output(["curl", "-s", "--noproxy", "*", "--http2", url, "-d", BODY])
    assert json.loads(answer) == server.score(BODY.encode())


@pytest.mark.parametrize("depth", [3, 900, 980, 1490, 100_000])
@pytest.mark.parametrize("shape", ['{"rows": [ROW]}', '{"context": ROW, "candidates": [{}]}'])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('[{"a":', "}]")])
def test_a_deeply_nested_cell_is_refused(server, depth, shape, opening, closing):
    row = json.dumps(ROW | {"ad": "CELL"})
    row = row.replace('"CELL"', opening * depth + "1" + closing * depth)
    assert server.ask("POST", "/score", shape.replace("ROW", row))[0] in (400, 422)


@pytest.mark.parametrize(
    "accept",
    [
        *("*/*", "text/plain;version=0.0.4", "text/plain;version=1.0.0", "caf\xe9"),
        "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    ],
)
def test_metrics_come_in_the_format_that_is_asked_for(server, accept):
    server.score(BODY.encode())
    with server.connect() as connection:
        connection.request("GET", "/metrics", None, {"Accept": accept, "Accept-Encoding": "gzip"})
        response = connection.getresponse()
        kind, text = response.headers["Content-Type"], gzip.decompress(response.read()).decode()
        connection.request("HEAD", "/metrics")
        assert "version=0.0.4" in connection.getresponse().headers["Content-Type"]
    assert kind == choose_encoder(accept)[1]
    assert "ctrlr_mean_score" in text
    if "openmetrics" in accept:  # its parser is strict
        assert list(openmetrics.text_string_to_metric_families(text))


def test_the_most_candidates_are_scored_from_a_body_in_pieces(server, models):
    candidates = ROWS * (limits.REQUEST_ROWS // len(ROWS))
    scores = server.score({"context": {}, "candidates": candidates})["scores"]
    assert scores == pytest.approx(api.load(models[0]).rank({}, candidates))


def test_metrics_sum_the_workers_and_show_skew(models, tmp_path):
    rows = [row | {"site": "site1", "ad": "7" if n % 4 else "new"} for n, row in enumerate(ROWS)]
    with Server(tmp_path, models[0], "--workers", 2) as server, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda row: server.score({"rows": [row]}), rows))
        wait_until(lambda: server.metrics()["ctrlr_request_latency_seconds_count"] == len(rows))
        found = server.metrics()
    mean = sum(answer["scores"][0] for answer in answers) / len(rows)
    assert found["ctrlr_mean_score"] == pytest.approx(mean)
    assert (found["ctrlr_unseen_share ad"], found["ctrlr_unseen_share site"]) == (0.25, 0)
    assert (found["ctrlr_unseen_values_total ad"], found["ctrlr_values_total ad"]) == (5, 20)


def test_no_request_fails_while_files_good_and_bad_replace_the_model(models, tmp_path):
    expected = {digest_of(model): api.load(model).score(ROW) for model in models}
    good, done = models[1].read_bytes(), threading.Event()
    flipped = good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]

    def ask():
        seen = set()
        with server.connect() as connection:
            while not done.wait(0.002):
                connection.request("POST", "/score", json.dumps({"rows": [ROW]}))
                answer = json.load(connection.getresponse())
                assert answer["scores"] == pytest.approx([expected[answer["model"]]])
                seen.add(answer["model"])
        return seen

    with Server(tmp_path, models[1], "--workers", 2) as server, ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            for number, content in enumerate([good[:999], b"", flipped, None]):
                warnings = server.log.count("stays")
                if content is None:
                    server.model.unlink()
                else:
                    server.model.write_bytes(content)  # in place, as cp does
                wait_until(lambda warnings=warnings: server.log.count("stays") > warnings)
                server.switch_to(models[number % 2])
        finally:
            done.set()
        assert set.union(*(client.result() for client in clients)) == set(expected)
        assert server.metrics()["ctrlr_model_swaps_total loaded"] == 4
    for cause in ("cut short", "checksum", "No such file"):
        assert any(cause in line and "served.ctrlr" in line for line in server.log.splitlines())


def test_a_model_in_an_object_store_is_watched_too(models, tmp_path, s3):  # noqa: F811
    with Server(tmp_path, s3.put("live", models[0].read_bytes())) as server:
        assert server.score({"rows": [ROW]})["model"] == digest_of(models[0])
        s3.put("live", models[1].read_bytes())
        wait_until(lambda: server.score({"rows": [ROW]})["model"] == digest_of(models[1]))


def test_requests_that_come_together_each_get_their_own_answer(models):
    scorer, model = Scorer(load_model(models[1])), api.load(models[0].with_name("sampled"))
    plain = [{"rows": [row]} for row in ROWS]
    others = [{"rows": [ROW | {"ad": True}]}, {"rows": ROWS}, {"rows": [ROW | {"bid": "?"}]}, {}]
    for other, status in zip([plain[0], *others], [200, 200, 200, 422, 400], strict=True):
        *found, last = scores_for([json.dumps(each).encode() for each in (*plain, other)], scorer)
        assert found == [{"scores": [pytest.approx(model.score(row))]} for row in ROWS]
        if status == 200:
            assert last["scores"] == pytest.approx(model.rank({}, other["rows"]))
        else:
            assert last.status == status


def test_sigterm_lets_an_open_request_finish(models, tmp_path):
    body = json.dumps({"rows": [ROW]}).encode()
    with Server(tmp_path, models[0]) as server, server.connect() as connection:
        connection.putrequest("POST", "/score")
        connection.putheader("Content-Length", len(body))
        connection.endheaders(body[:9])
        server.process.terminate()
        wait_until(lambda: not is_listening(server))
        connection.send(body[9:])
        assert len(json.load(connection.getresponse())["scores"]) == 1
        assert server.process.wait(60) == 0
    assert not list(tmp_path.glob("ctrlr-serve-*"))


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs Linux")
def test_a_dead_worker_is_replaced_and_none_outlives_the_server(models, tmp_path):
    with Server(tmp_path, models[0]) as server:
        pid = server.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        (worker,) = (
            each for each in children if "spawn" in Path(f"/proc/{each}/cmdline").read_text()
        )
        os.kill(int(worker), signal.SIGSTOP)
        time.sleep(1)  # so that it dies while the supervisor awaits its answer
        os.kill(int(worker), signal.SIGKILL)
        wait_until(lambda: not os.path.exists(f"/proc/{worker}"), seconds=60)
        assert server.ask("GET", "/health")[0] == 200
        server.process.kill()
        wait_until(lambda: not is_listening(server))
    assert not list(tmp_path.glob("ctrlr-serve-*"))


def test_it_says_why_it_cannot_start(ctrlr, write, server, models):
    assert "absent: No such file" in ctrlr("serve", "absent", status=1).err
    assert "junk: this is not a" in ctrlr("serve", write("junk", "x" * 99), status=1).err
    ctrlr("train", write("rows.svm", "1 1:1\n0 2:1\n"), "-o", "plain")
    assert "knows no columns" in ctrlr("serve", "plain", status=1).err
    assert "in use" in ctrlr("serve", models[0], "--port", server.port, status=1).err
