"""The routes."""

import threading
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Header, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ...engine import Captioner, InputError
from ...engine.result import NOTICE
from ..batch.inputs import Input
from . import schema
from .access import Access
from .admission import Admission, Limits
from .answer import Answer, Job, Pools
from .kserve.inference import JSON_LENGTH, VERSION, Inference, model_config, model_metadata
from .kserve.statistics import Statistics
from .metrics import Metrics
from .page import page_html
from .page.study import MAX_FILES, UploadedStudy
from .replies import page_reply, refusal, reply
from .service import Service
from .uploads import Choices, Upload, read_upload, read_uploads


class CaptionChoices(Choices):
    stream: bool = False


def application(captioner: Captioner, limits: Limits, access: Access) -> ASGIApp:
    """Returns the ASGI application that serves a loaded model."""
    service = Service(captioner, limits, Metrics())
    pools = Pools(captioner.concurrency)
    page = page_html(captioner, limits, bool(access.token))
    app = FastAPI(
        title="lesioncap",
        description=NOTICE,
        version=version("lesioncap"),
        responses=schema.PROBLEMS,
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError, InputError), _refuse),
        docs_url=None,  # both viewers load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        # Otherwise the environment could have FastAPI export requests and errors through OpenTelemetry.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )

    def answer(upload: Upload, run: Callable[[Input, threading.Event], Response | Iterable[bytes]]) -> Answer:
        def plan() -> Job:
            source = service.inspect(upload)
            return Job(source.contents.frames > 1, lambda cancel: run(source, cancel))

        return Answer(pools, plan)

    @app.post("/v1/caption", openapi_extra=schema.UPLOAD, responses=schema.RECORDS)
    async def caption(request: Request, choices: Annotated[CaptionChoices, Query()]) -> Response:
        """Captions an image, a DICOM file or a video, sent as the body or in a form."""
        upload = await read_upload(request, choices)
        if choices.stream:
            return answer(upload, lambda *given: map(msgspec.json.encode, service.events(upload, *given)))
        return answer(upload, lambda *given: reply(service.records(upload, *given)))

    @app.post("/v1/report", openapi_extra=schema.UPLOAD, responses=schema.REPORT)
    async def report(request: Request, choices: Annotated[CaptionChoices, Query()]) -> Response:
        """The data that the page draws its report from, for one file or a form of several."""
        uploads = await read_uploads(request, choices, MAX_FILES)

        def plan() -> Job:
            study = UploadedStudy(service, uploads)
            if choices.stream:
                return Job(study.total > 1, lambda cancel: map(msgspec.json.encode, study.events(cancel)))
            return Job(study.total > 1, lambda cancel: reply(study.report(cancel)))

        return Answer(pools, plan)

    @app.get("/", response_class=HTMLResponse)
    async def home() -> Response:
        return page_reply(page)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v2")
    async def server() -> Response:
        return reply(
            {
                "name": app.title,
                "version": app.version,
                "extensions": ["binary_tensor_data", "model_configuration", "schedule_policy", "statistics"],
            }
        )

    @app.get("/v2/health/live")
    @app.get("/v2/health/ready")
    async def health() -> Response:
        """The server answers only once its model is loaded and warm."""
        return reply({"live": True, "ready": True})

    _add_model(app, service, pools)
    schema.complete(app, bool(access.token))
    return Admission(app, limits, access, service.metrics)


def _add_model(app: FastAPI, service: Service, pools: Pools) -> None:
    name, router = service.captioner.bundle.manifest.name, APIRouter()
    statistics = Statistics(name)

    async def known_model(model: Annotated[str, Path(examples=[name])]) -> None:
        if model != name:
            raise HTTPException(404, f"The only model here is {name}.")

    @router.get("")
    async def metadata() -> Response:
        return reply(model_metadata(name))

    @router.get("/config")
    async def config() -> Response:
        return reply(model_config(name))

    @app.get("/v2/models/stats")
    @router.get("/stats")
    async def stats() -> Response:
        return reply(statistics.report())

    @app.post("/v2/repository/index")
    async def index() -> Response:
        return reply([{"name": name, "version": VERSION, "state": "READY"}])

    @router.get("/ready")
    async def ready() -> Response:
        return reply({"name": name, "ready": True})

    @router.post("/infer", openapi_extra=schema.INFERENCE)
    async def infer(
        request: Request, length: Annotated[int | None, Header(alias=JSON_LENGTH, ge=0)] = None
    ) -> Response:
        body, arrived = await request.body(), time.monotonic()

        def plan() -> Job:
            with statistics.counted(arrived, final=False):
                inference = Inference.read(body, length, arrived)
                source = service.inspect(inference.upload)

            def run(cancel: threading.Event) -> Response:
                with statistics.counted(arrived):
                    records = service.records(inference.upload, source, cancel)
                return inference.respond(name, records if isinstance(records, list) else [records])

            return Job(source.contents.frames > 1, run)

        return Answer(pools, plan)

    for prefix in ("/v2/models/{model}", f"/v2/models/{{model}}/versions/{VERSION}"):
        app.include_router(router, prefix=prefix, dependencies=[Depends(known_model)])


async def _refuse(_: Request, error: Exception) -> Response:
    return refusal(error)
