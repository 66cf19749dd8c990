"""FastAPI serves a classifier from a plain endpoint, which it runs on a pool of threads."""

import reporting
import serving
import torch
from fastapi import FastAPI

app = FastAPI()
model = serving.make_classifier()


@app.post("/classify")
def classify(request: serving.Request):
    with torch.inference_mode():
        scores = model(torch.tensor([request.tokens]))
    return {"scores": scores.mean(1).softmax(-1)[0].tolist()}


with reporting.loop(serving.progress):
    serving.serve(app)
reporting.report(serving.scores(), requests=serving.REQUESTS)
