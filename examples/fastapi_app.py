"""A guard in your own FastAPI app.

MODEL=model.keras CALIBRATION=guard.joblib uvicorn fastapi_app:app
"""

import os

import keras
from fastapi import FastAPI, HTTPException, Response, UploadFile
from prometheus_client import CONTENT_TYPE_LATEST

from guard import DataError, Guard, Rejected
from guard.metrics import exposition

model = Guard(keras.saving.load_model(os.environ["MODEL"]), os.environ["CALIBRATION"]).warmup()
app = FastAPI()


@app.post("/classify")
def classify(image: UploadFile) -> dict[str, int]:
    try:
        return {"label": int(model.predict(model.read_image(image.file.read())).argmax())}
    except DataError as error:
        raise HTTPException(400, str(error)) from error
    except Rejected as error:
        raise HTTPException(422, "This image was rejected.") from error  # Tell the client no more than that.


@app.get("/metrics")
def metrics() -> Response:
    """Keep this path away from clients, at your proxy: it reveals p-values."""
    return Response(exposition(), media_type=CONTENT_TYPE_LATEST)
