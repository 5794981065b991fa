"""A guarded classifier behind HTTP: GUARD=run/guard uvicorn serve:app"""

import logging
import os

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

import advsieve

MOST_BYTES = 20 * 2**20

guard, app = advsieve.Guard.load(os.environ["GUARD"]), FastAPI()
log = logging.getLogger("uvicorn.error")


@app.post("/classify")
async def classify(request: Request) -> dict[str, int]:
    picture = bytearray()
    async for chunk in request.stream():
        picture += chunk
        if len(picture) > MOST_BYTES:
            raise HTTPException(413, "The picture is too large.")
    try:
        (verdict,) = (await run_in_threadpool(guard, [bytes(picture)])).rows()
    except advsieve.InputError:
        raise HTTPException(422, "That is not a picture that can be read.") from None
    if verdict.flagged:
        # The caller gets the repaired label, and no sign of the flag.
        log.warning("Flagged: %s", verdict)
    return {"label": verdict.label}
