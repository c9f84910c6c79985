"""`guard serve`, as a real process on a real socket."""

import asyncio
import base64
import io
import json
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from benchmarks.servers import GUARD, running
from calibrate.checking import check_source
from calibrate.data.sources import open_source
from guard.serving import protocol
from guard.serving.batcher import Batcher
from guard.serving.limits import Limits, Refusal
from guard.verdict import Verdict
from tests.helpers import private_guard, quick
from tests.test_models import INK, X, two_inputs, two_outputs

PREDICT = "/v1/models/digits:predict"


@pytest.fixture(scope="module")
def folder(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    shutil.copy(files.guard, folder)
    return folder


@pytest.fixture(scope="module")
def server(files, folder):
    options = ("--max-body-mb", 1, "--max-batch", 40, "--watch", "--review-folder", folder / "review")
    with running(*GUARD, "serve", files.model, folder / "guard.joblib", "--port", "{port}", *options) as started:
        assert started.metric("guard_inputs_total") == started.metric("guard_latency_seconds_count") == 0
        yield started


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, timeout=60) as opened:
        yield opened


def png(image, size=None):
    buffer, picture = io.BytesIO(), Image.fromarray(np.rint(image[..., 0] * 255).astype(np.uint8))
    (picture.resize(size) if size else picture).save(buffer, "PNG")
    return buffer.getvalue()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_it_listens_on_loopback_and_reports_its_status(server, client):
    listening = [c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    for path in ("/v1/models/digits", "/v1/models/digits/versions/1"):
        assert client.get(path).json()["model_version_status"][0]["state"] == "AVAILABLE"
    signature = client.get("/v1/models/digits/metadata").json()["metadata"]["signature_def"]["signature_def"]
    assert [dim["size"] for dim in signature["serving_default"]["inputs"]["inputs"]["tensor_shape"]["dim"]] == [
        "-1",
        "16",
        "16",
        "1",
    ]
    assert client.get("/healthz").status_code == 200
    assert client.get("/metrics", headers={"X-Forwarded-For": "203.0.113.9"}).status_code == 403


def test_every_request_form_gives_the_models_answer(client, model, accepted):
    x = accepted[:2]
    forms = [
        ({"json": {"instances": x.tolist(), "signature_name": "serving_default"}}, "predictions"),
        ({"json": {"instances": [{"image": row.tolist()} for row in x]}}, "predictions"),
        ({"json": {"instances": [{"b64": base64.b64encode(png(row)).decode()} for row in x]}}, "predictions"),
        ({"json": {"inputs": x.tolist()}}, "outputs"),
        ({"json": {"inputs": {"image": x.tolist()}}}, "outputs"),
        ({"content": npy(x)}, "predictions"),
        ({"files": [("image", ("a.png", png(row))) for row in x]}, "predictions"),
        ({"content": png(x[0]), "headers": {"content-type": "image/png"}}, "predictions"),
    ]
    for request, key in forms:
        ((found_key, found),) = client.post(PREDICT, **request).json().items()
        assert found_key == key
        np.testing.assert_allclose(found, model(x[: len(found)]), atol=1e-5)


def test_a_rejection_is_an_error_that_reveals_nothing(client, guard, folder, accepted, hostile):
    x = np.stack([accepted[0], hostile[0], accepted[1] * np.nan])
    response = client.post(PREDICT, content=json.dumps({"instances": x.tolist()}))
    reply = response.json()
    assert response.status_code == 422 and set(reply) == {"error", "rejected", "invalid", "accepted"}
    assert (reply["rejected"], reply["invalid"], [row["index"] for row in reply["accepted"]]) == ([1, 2], [2], [0])
    assert "fusion" not in response.text
    kept = check_source(guard, open_source(folder / "review"))["verdicts"]
    assert [row["reason"] for row in kept[-2:]] == ["fusion", "invalid"]


def test_bad_requests_get_a_4xx_and_count_no_input(server, client, accepted):
    before, image = server.metric("guard_inputs_total"), {"content-type": "image/png"}
    claims_terabytes = npy(accepted[:1]).replace(b"(1, 16, 16, 1), }    ", b"(99999999999, 16), } ")
    for request, status in [
        ({"content": b"{"}, 400),
        ({"content": b"[" * 100_000}, 400),
        ({"json": {"instances": [], "inputs": []}}, 400),
        ({"json": {"instances": []}}, 400),
        ({"json": {"instances": 3}}, 400),
        ({"json": {"instances": [[1, 2], [3]]}}, 400),
        ({"json": {"instances": [{"a": 1}, {"b": 2}]}}, 400),
        ({"json": {"inputs": {"a": [1], "b": [2]}}}, 400),
        ({"json": {"instances": [["x"]]}}, 400),
        ({"json": {"instances": [{"b64": 5}]}}, 400),
        ({"json": {"instances": accepted[0].tolist()}}, 400),
        ({"json": {"instances": accepted[:1].tolist(), "signature_name": "other"}}, 400),
        ({"content": claims_terabytes}, 400),
        ({"content": npy(np.array([{}]))}, 400),
        ({"content": b"junk", "headers": image}, 400),
        ({"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=x"}}, 400),
        ({"content": npy(accepted[:41])}, 413),
        ({"content": b" " * 2_000_000}, 413),
        ({"content": iter([b" " * 500_000] * 3)}, 413),
        ({"content": png(accepted[0] * 0, (6000, 6000)), "headers": image}, 413),
    ]:
        response = client.post(PREDICT, **request)
        assert (response.status_code, list(response.json())) == (status, ["error"]), response.text
    assert client.post("/v1/models/other:predict").status_code == 404
    assert client.get(PREDICT).status_code == 405
    assert server.metric("guard_inputs_total") == before


def test_concurrent_clients_get_their_own_answers_across_reloads(
    server, client, folder, files, guard, accepted, hostile
):
    pool = np.concatenate([accepted[:30], hostile[:10]])
    expected, before, stop = guard.check(pool), server.metric("guard_inputs_total"), []

    def traffic(start):
        sent = 0
        while not stop:
            row = (start + 7 * sent) % len(pool)
            response, sent = client.post(PREDICT, content=npy(pool[row, None])), sent + 1
            assert response.status_code == (422 if expected.rejected[row] else 200)
            if expected.accepted[row]:
                np.testing.assert_allclose(response.json()["predictions"][0], expected.outputs[row], atol=1e-5)
            time.sleep(0.01)
        return sent

    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(traffic, start) for start in range(8)]
        try:
            (folder / "guard.joblib").write_bytes(b"broken")
            until(lambda: server.metric("guard_reloads_total", result="failed"))
            shutil.copy(files.guard, folder)
            server.process.send_signal(signal.SIGHUP)
            until(lambda: server.metric("guard_reloads_total", result="ok"))
        finally:
            stop.append(True)
    assert server.metric("guard_inputs_total") - before == sum(each.result() for each in clients)
    assert server.metric("guard_batch_size_count") < server.metric("guard_batch_size_sum")
    assert "the old guard is still serving" in server.log.read_text()


def test_sigterm_answers_accepted_requests(server, accepted):
    body = npy(accepted[:1])
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body[:9]
        )
        time.sleep(1)
        server.process.terminate()
        time.sleep(1)
        connection.sendall(body[9:])
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert server.process.wait(60) == 0


def test_a_full_queue_refuses_and_a_failing_request_spares_its_companions(guard, accepted):
    async def scenario():
        batcher = Batcher(most_waiting=3)
        batches = [accepted[:1], np.full((1, 16, 16, 1), "x"), accepted[1:2], accepted[2:3]]
        return await asyncio.gather(*(batcher.check(guard, [batch]) for batch in batches), return_exceptions=True)

    first, broken, third, late = asyncio.run(scenario())
    assert [*first.labels, *third.labels] == guard.check(accepted[:2]).labels.tolist()
    assert isinstance(broken, Exception) and isinstance(late, Refusal) and late.status == 503


def test_only_quick_calls_run_on_the_event_loop(guard, accepted, monkeypatch):
    verdict, on_loop, now = guard.check(accepted[:1]), [], [0.0]

    def check(x):
        on_loop.append(threading.current_thread() is threading.main_thread())
        now[0] += x.flat[0]
        return verdict

    async def scenario():
        batcher, timed = Batcher(100), SimpleNamespace(check=check, calibration=guard.calibration)
        for rows, seconds in [(1, 2e-4), (1, 2e-4), (50, 1e-2), (1, 2e-4), (1, 1.0), (1, 1.0)]:
            await batcher.check(timed, [np.full((rows, 1), seconds)])

    monkeypatch.setattr("guard.serving.batcher.time", SimpleNamespace(perf_counter=lambda: now[0]))
    asyncio.run(scenario())
    assert on_loop == [False, True, False, False, True, False]


def sent(verdict, guard, by_column=False):
    return json.loads(protocol.encoded(protocol.reply(verdict, guard, by_column=by_column)[1]))


@given(arrays(st.sampled_from(["float16", "float32", "int32"]), array_shapes(max_dims=3, max_side=3)), st.data())
def test_a_reply_holds_each_accepted_output_exactly(guard, outputs, data):
    rejected = data.draw(arrays(bool, len(outputs)))
    reasons = np.where(rejected, "fusion", "")
    reply = sent(Verdict(rejected, np.asfortranarray(outputs), rejected, rejected, {}, reasons), guard)
    found = [row["prediction"] for row in reply["accepted"]] if rejected.any() else reply["predictions"]
    np.testing.assert_equal(found, outputs[~rejected].tolist())


@given(arrays(st.sampled_from(["<f4", ">f8", "u1"]), (2, 16, 16, 1)), st.sampled_from([(1, 0), (2, 0)]), st.booleans())
def test_an_npy_body_is_read_as_it_was_saved(guard, x, version, fortran):
    np.lib.format.write_array(body := io.BytesIO(), np.asfortranarray(x) if fortran else x, version)
    np.testing.assert_array_equal(protocol.from_npy(body.getvalue(), guard, Limits()).batch[0], x)


def test_named_inputs_and_outputs_follow_the_protocol():
    model, x = two_inputs(True), {"picture": X[:300], "ink": INK[:300]}
    guarded = private_guard(model, quick(model, x))
    by_row = {"instances": [{name: part[at].tolist() for name, part in x.items()} for at in range(2)]}
    by_column = {"inputs": {name: part[:2].tolist() for name, part in x.items()}}
    for request in (by_row, by_column):
        batch = protocol.from_json_body(json.dumps(request).encode(), guarded, Limits()).batch
        assert all(np.array_equal(part, x[name][:2]) for name, part in guarded.calibration.inputs.pack(batch).items())
    model = two_outputs()
    guarded = private_guard(model, quick(model, X[:300]), mode="monitor")
    verdict = guarded.check(X[:2])
    assert sent(verdict, guarded)["predictions"][1]["box"] == verdict.outputs["box"][1].tolist()
    assert sent(verdict, guarded, by_column=True)["outputs"]["digit"] == verdict.outputs["digit"].tolist()
