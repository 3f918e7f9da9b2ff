"""The HTTP routes that batch.js calls. Each needs the user's token, and may be repeated after a lost response."""

import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect
from starlette.routing import Mount
from starlette.types import ASGIApp, Receive, Scope, Send

from ..reading import MAX_FILE_BYTES
from ..reading.source import create_memory_source
from .batch_evaluation import MAX_TABLE_BYTES, TABLE_TOO_LARGE_MESSAGE, format_predictions_csv
from .batch_jobs import Batch, BatchError, BatchState, BatchStore, UploadedFile
from .batch_tab import EXPIRED_MESSAGE, render_row_detail, render_view
from .batch_table import TableQuery
from .errors import report_error
from .inputs import ServedModels
from .uploads import UPLOAD_TTL_SECONDS

_MOUNT_PATH = "/batch_api"
# A header, not a cookie or a part of the URL: no other site can make a browser send it, and no access log has it.
Token = Annotated[str, Header(alias="X-Batch-Token", pattern="^[0-9a-f]{32}$")]


class BatchRequest(BaseModel):
    model: str
    files: list[UploadedFile] = Field(min_length=1)


class ViewRequest(TableQuery):
    batch_id: str = ""


@contextmanager
def open_batch_api(models: ServedModels) -> Iterator[Mount]:
    """Yield the route for the app. On exit, stop and delete every batch."""
    with closing(BatchStore(models)) as store:
        yield mount_batch_api(create_batch_api(store))


def mount_batch_api(api: ASGIApp) -> Mount:
    """A plain `Mount` finds no route if the app has a `root_path` that a proxy has removed from the request's path."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        prefix = scope["path"].partition(f"{_MOUNT_PATH}/")[0]
        await api({**scope, "root_path": prefix + _MOUNT_PATH}, receive, send)

    return Mount(_MOUNT_PATH, handle_request)


def create_batch_api(store: BatchStore) -> FastAPI:
    async def disable_caching(response: Response) -> None:
        response.headers["Cache-Control"] = "no-store"

    api = FastAPI(openapi_url=None, dependencies=[Depends(disable_caching)])
    api.add_exception_handler(BatchError, lambda _, error: JSONResponse({"detail": str(error)}, 400))
    api.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))

    async def get_batch(token: Token, batch_id: str) -> Batch:
        if batch := store.get_batch(token, batch_id):
            return batch
        raise HTTPException(404, EXPIRED_MESSAGE)

    @api.post("/view")
    def get_view(token: Token, query: ViewRequest) -> dict[str, Any]:
        """The requested batch or, if there is no such batch, the user's latest."""
        batch_ids = list(store.list_batches(token))
        batch_id = query.batch_id if query.batch_id in batch_ids or not batch_ids else batch_ids[-1]
        return render_view(store, token, batch_id, query)

    @api.put("/batches/{batch_id}")
    def create_batch(token: Token, batch_id: str, body: BatchRequest) -> list[int]:
        """Returns the indices of the files to upload, which excludes those over the size limit."""
        try:
            batch = store.create_batch(token, batch_id, body.model, body.files)
        except OSError as error:
            raise HTTPException(500, report_error(error)) from error
        return [index for index, file in enumerate(batch.files) if file.size <= MAX_FILE_BYTES]

    @api.put("/batches/{batch_id}/files/{index}")
    async def upload_file(batch: Annotated[Batch, Depends(get_batch)], index: int, request: Request) -> None:
        if batch.state is not BatchState.UPLOADING or not 0 <= index < len(files := batch.files):
            raise HTTPException(409, f"The batch does not expect a file at index {index}.")
        path = batch.get_upload_path(index)
        partial_path = path.with_suffix(f".{secrets.token_hex(8)}")  # an interrupted attempt may still be open
        try:
            with partial_path.open("wb") as file:
                async for chunk in request.stream():
                    if file.tell() + len(chunk) > min(files[index].size, MAX_FILE_BYTES):
                        raise HTTPException(413, "The file is larger than its declared size, or than the limit.")
                    file.write(chunk)
                    batch.upload_deadline = time.monotonic() + UPLOAD_TTL_SECONDS
            partial_path.replace(path)
        except OSError as error:
            if not batch.has_ended:  # otherwise its directory was removed on purpose
                store.end_batch(batch, BatchState.FAILED, report_error(error))
            raise HTTPException(409, "The batch has ended.") from error
        finally:
            partial_path.unlink(missing_ok=True)

    @api.post("/batches/{batch_id}/start")
    def start_batch(batch: Annotated[Batch, Depends(get_batch)]) -> None:
        store.start_batch(batch)

    @api.post("/batches/{batch_id}/stop")
    def stop_batch(batch: Annotated[Batch, Depends(get_batch)]) -> None:
        store.end_batch(batch, BatchState.STOPPED)

    @api.delete("/batches/{batch_id}")
    def delete_batch(token: Token, batch_id: str) -> None:
        store.delete_batch(token, batch_id)

    @api.put("/batches/{batch_id}/labels")
    async def upload_label_table(batch: Annotated[Batch, Depends(get_batch)], name: str, request: Request) -> None:
        content = bytearray()
        async for chunk in request.stream():  # read to its end, or a browser would report a lost connection
            content += chunk[: MAX_TABLE_BYTES + 1 - len(content)]
        if len(content) > MAX_TABLE_BYTES:
            raise HTTPException(413, TABLE_TOO_LARGE_MESSAGE)
        store.add_label_table(batch, create_memory_source(name, bytes(content)))

    @api.get("/batches/{batch_id}/rows/{index}")
    def get_row_detail(batch: Annotated[Batch, Depends(get_batch)], index: int) -> str:
        if not 0 <= index < len(batch.rows):
            raise HTTPException(404, f"The batch has no row at index {index}.")
        return render_row_detail(batch, batch.rows[index])

    @api.get("/batches/{batch_id}/evaluation")
    def get_evaluation(batch: Annotated[Batch, Depends(get_batch)]) -> str:
        return batch.evaluation.html if batch.evaluation else ""

    @api.get("/batches/{batch_id}/downloads/{kind}")
    def get_download(
        batch: Annotated[Batch, Depends(get_batch)], kind: Literal["predictions", "metrics"]
    ) -> dict[str, str]:
        predictions = [row.prediction for row in batch.rows]
        stem = f"{kind}-{re.sub(r'[^\w.-]+', '-', batch.model_name)}"
        if len(predictions) < batch.total:
            stem += f"-partial-{len(predictions)}-of-{batch.total}"
        if kind == "predictions" and batch.backend:
            return {"name": f"{stem}.csv", "content": format_predictions_csv(predictions, batch.backend.decision_rule)}
        if kind == "metrics" and batch.evaluation and batch.evaluation.summary:
            return {"name": f"{stem}.json", "content": json.dumps(batch.evaluation.summary, indent=1)}
        raise HTTPException(404, f"The batch has no {kind} yet.")

    return api
