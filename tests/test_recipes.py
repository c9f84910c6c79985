"""The examples, and Ray Serve, on real local servers."""

import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
from prometheus_client.multiprocess import MultiProcessCollector

from benchmarks.servers import free_port, running
from calibrate import calibrate
from guard.detectors.testing import CHECKS, Trial
from guard.loading import import_modules
from tests.helpers import ROOT, python
from tests.test_serving import png

EXAMPLES = ROOT / "examples"


def test_the_example_detector_keeps_the_contract_and_detects(model, data, attacked):
    import_modules([str(EXAMPLES / "own_detector.py")])
    trial = Trial("edges:gap=2", calibrate, model, data.clean.x[:400])
    for check in CHECKS:
        check(trial)
    assert trial.guard.check(attacked.x).rejected.mean() > 0.5


def test_fastapi_under_gunicorn_counts_every_request_once(files, guard, accepted, hostile):
    command = (sys.executable, "-m", "gunicorn", "fastapi_app:app", "--bind", "127.0.0.1:{port}")
    options = {"ready": "/metrics", "cwd": EXAMPLES, "MODEL": files.model, "CALIBRATION": files.guard}
    with running(*command, **options) as server:

        def post(image):
            return httpx.post(f"{server.url}/classify", files={"image": image}, timeout=60)

        assert post(png(accepted[0])).json() == {"label": guard.check(accepted[:1]).labels[0]}
        assert (post(png(hostile[0])).status_code, post(b"junk").status_code) == (422, 400)
        sent, workers = 2, psutil.Process(server.process.pid).children()
        with ThreadPoolExecutor(8) as threads:
            while sent < 3000 and not all(counted(worker) for worker in workers):
                sent += len(list(threads.map(post, [png(accepted[0])] * 8)))
        assert len(workers) == 2 and all(counted(worker) for worker in workers)
        assert server.metric("guard_inputs_total") == server.metric("guard_p_value_count") == sent
        assert server.metric("guard_fpr_budget") == 0.05  # One series, not one for each worker.


def counted(worker):
    """Whether this worker's own counter file holds any input."""

    own = [file.path for file in worker.open_files() if "counter_" in file.path]
    return any(sample.value for family in MultiProcessCollector.merge(own) for sample in family.samples)


RAY = """
import json, sys, time, httpx, numpy as np, ray
from concurrent.futures import ThreadPoolExecutor
from ray import serve
from guard.serving.ray import application
model, calibration, inputs, port = sys.argv[1:]
ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=10**8, log_to_driver=False)
try:
    serve.start(http_options={"port": int(port)})
    serve.run(application(model, calibration, replicas=2))
    url = f"http://127.0.0.1:{port}"
    def post(row):
        return httpx.post(url + "/v1/models/digits:predict", json={"instances": [row.tolist()]}, timeout=120).json()
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(post, np.load(inputs)))
    for _ in range(100):
        metrics = httpx.get(url + "/metrics", timeout=60).text
        if f'guard_batch_size_sum{{model="digits"}} {len(replies)}.0' in metrics:
            break
        time.sleep(0.2)
    replicas = serve.status().applications["default"].deployments["Replica"].replica_states["RUNNING"]
    print(json.dumps({"replies": replies, "metrics": metrics, "replicas": replicas}))
finally:
    serve.shutdown()
    ray.shutdown()
"""


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="ray is not installed")
def test_ray_serve_with_two_replicas(files, guard, accepted, hostile, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate([accepted[:30], hostile[:10]]))
    printed = python(
        "-c",
        RAY,
        files.model,
        files.guard,
        tmp_path / "x.npy",
        free_port(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_worker_niceness="0",
    )
    found = json.loads(next(line for line in printed.splitlines() if line.startswith('{"replies')))
    assert found["replicas"] == 2
    predictions = [reply["predictions"][0] for reply in found["replies"][:30]]
    np.testing.assert_allclose(predictions, guard.predict(accepted[:30]), atol=1e-5)
    assert [reply["rejected"] for reply in found["replies"][30:]] == [[0]] * 10
    for outcome, count in (("accepted", 30), ("rejected", 10)):
        assert f'guard_inputs_total{{model="digits",outcome="{outcome}"}} {count}.0' in found["metrics"]
