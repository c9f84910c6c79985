"""Several workers, counted together.

MODEL=model.keras CALIBRATION=guard.joblib gunicorn fastapi_app:app
"""

import os
import shutil
import tempfile

workers = 2
worker_class = "uvicorn_worker.UvicornWorker"
timeout = 120  # Loading and warming up a model takes a while.
preload_app = False  # TensorFlow does not survive a fork.

# Set before any worker imports prometheus_client. Each start needs an empty folder; a reload keeps the old one.
if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(prefix="guard-metrics-")


def on_exit(server: object) -> None:
    if "guard-metrics-" in (folder := os.environ["PROMETHEUS_MULTIPROC_DIR"]):
        shutil.rmtree(folder)
