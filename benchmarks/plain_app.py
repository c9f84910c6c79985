"""The usual way to serve an unguarded model, to compare with. COMPILED=1 swaps `predict` for a tf.function."""

import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from fastapi import FastAPI

model = keras.saving.load_model(os.environ["MODEL"], compile=False)
compiled = tf.function(lambda x: model(x, training=False))
app = FastAPI()


@app.post("/v1/models/{name}:predict")
def predict(name: str, request: dict[str, Any]) -> dict[str, Any]:
    x = np.array(request["instances"], np.float32)
    outputs = compiled(x).numpy() if os.environ.get("COMPILED") == "1" else model.predict(x, verbose=0)
    return {"predictions": outputs.tolist()}


@app.get("/readyz")
def ready() -> object:
    return predict("", {"instances": np.zeros((1, *model.input_shape[1:]))})
