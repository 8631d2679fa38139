"""The front's routes. It answers for its listings itself, and forwards the rest by the request's `model`."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from llama_wizard import __version__
from llama_wizard.errors import UserError
from llama_wizard.generation import Json
from llama_wizard.model_names import is_local
from llama_wizard.providers.protocol import ProviderInfo
from llama_wizard.server import threads
from llama_wizard.server.app import guarded_app
from llama_wizard.server.config import ServerConfig, read_duration
from llama_wizard.server.encoding import client_left, json_response
from llama_wizard.server.failures import ApiError
from llama_wizard.server.front.forwarding import UnreachableError, forward
from llama_wizard.server.front.host import Host, ModelProcess, Offer
from llama_wizard.server.front.pool import Pool, Resident
from llama_wizard.server.ollama import models as ollama
from llama_wizard.server.ollama.writer import OllamaWriter
from llama_wizard.server.openai.models import model_card, model_list
from llama_wizard.server.reading import parse_json, read_bytes
from llama_wizard.server.request_log import entry_of
from llama_wizard.server.service import is_name_of
from llama_wizard.suggest import nearest

_OPENAI_PREFIXES = ("/v1", "/v1/openai/v1")
_OPENAI_ROUTES = ("/chat/completions", "/completions", "/responses", "/embeddings")
_FORWARDED = (
    *(prefix + route for prefix in _OPENAI_PREFIXES for route in _OPENAI_ROUTES),
    *("/v1/rerank", "/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"),
    *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings"),
    *("/v2/models/{model:path}/generate", "/v2/models/{model:path}/generate_stream"),
)
# To Ollama's clients, a request without this field only loads or unloads the model.
_PROMPT_FIELDS = {"/api/chat": "messages", "/api/generate": "prompt"}
_SMALL_BODY = 2**15  # parsing a larger one on the event loop would hold up every stream


class _WhileClientWaits(Response):
    """A response that some work sends, and that is cancelled if the client leaves."""

    def __init__(self, work: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        working = asyncio.ensure_future(self._work(send))
        leaving = asyncio.create_task(client_left(receive))
        try:
            await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
        finally:
            working.cancel()
            leaving.cancel()


def _parse(raw: bytes) -> Json:
    try:
        body = parse_json(raw.decode())
    except UnicodeDecodeError:
        raise ApiError(400, "The request body is not UTF-8 text.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    return body


async def _read(request: Request) -> tuple[bytes, Json]:
    raw = await read_bytes(request)
    return raw, _parse(raw) if len(raw) <= _SMALL_BODY else await threads.run_on(threads.COSTLY, lambda: _parse(raw))


def _keep_alive_in(body: Json) -> float | None:
    try:
        given = body.get("keep_alive")
        seconds = None if given is None else read_duration(given)
    except ValueError as error:
        raise ApiError(400, f"keep_alive: {error}", "keep_alive", cause="keep_alive is not valid.") from None
    return math.inf if seconds is not None and seconds < 0 else seconds


async def _body_for(process: ModelProcess, offer: Offer, raw: bytes, body: Json) -> bytes:
    """The client's own bytes, unless they hold something that only the front understands."""
    passed = {name: value for name, value in body.items() if name != "keep_alive"}
    asked = body.get("model")
    # A container sees a model's folder under another path, and an older release knows fewer aliases.
    if isinstance(asked, str) and (is_local(asked) or not process.is_this_release):
        passed["model"] = offer.name
    if len(passed) == len(body) and passed.get("model") == asked:
        return raw

    def encoded() -> bytes:
        # ASCII escapes could triple the size, and so pass the limit on a body.
        return json.dumps(passed, ensure_ascii=False, separators=(",", ":")).encode()

    return encoded() if len(raw) <= _SMALL_BODY else await threads.run_on(threads.COSTLY, encoded)


def _choose(asked: str, offers: list[Offer]) -> Offer:
    """A listed id comes first, then a distribution's name, then the model that a distribution runs."""
    bare = asked.removesuffix(":latest")
    exact = [offer for offer in offers if offer.id in (asked, bare)] or [each for each in offers if each.name == bare]
    matches = exact or [offer for offer in offers if is_name_of(asked, offer.name, offer.info.model)]
    if matches:
        return next((offer for offer in matches if offer.id == offer.info.model), matches[0])
    meant = nearest(asked[:200], [offer.id for offer in offers])
    advice = f"Did you mean {meant}?" if meant else "GET /v1/models lists those on offer."
    problem = f"No model called {asked[:200]!r} is on offer. {advice} A request never downloads one: use `llama pull`."
    raise ApiError(404, problem, "model", "model_not_found", cause="No such model is on offer.")


def _expiry(resident: Resident) -> datetime | None:
    return datetime.fromtimestamp(resident.expires, UTC) if math.isfinite(resident.expires) else None


class _Front:
    """The routes' handlers."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._pool = Pool(host)
        self._started = datetime.now(UTC)
        self._ids_by_alias: dict[str, str] = {}  # spares each request to a loaded model a scan of the disk

    def _loaded(self) -> list[tuple[Resident, ModelProcess]]:
        return [(each, each.process) for each in self._pool.residents.values() if each.process and not each.is_stopping]

    async def _offers(self) -> list[Offer]:
        """A loaded model keeps the settings that it was loaded with."""
        offers = await threads.run_on(threads.QUICK, self._host.offers)
        loaded = {each.offer.id: replace(each.offer, info=process.info) for each, process in self._loaded()}
        return list(({offer.id: offer for offer in offers} | loaded).values())

    async def _find(self, asked: object) -> Offer:
        if not asked or not isinstance(asked, str):
            raise ApiError(400, "This server has several models. Give the name of one in `model`.", "model")
        residents = self._pool.residents
        bare = asked.removesuffix(":latest")
        if resident := residents.get(bare) or residents.get(self._ids_by_alias.get(asked, bare)):
            return resident.offer
        offer = _choose(asked, await threads.run_on(threads.QUICK, self._host.offers))
        still_loaded = {alias: model for alias, model in self._ids_by_alias.items() if model in residents}
        self._ids_by_alias = still_loaded | {asked: offer.id}
        return offer

    async def _acquire(self, offer: Offer, keep_alive: float | None) -> tuple[Resident, ModelProcess]:
        try:
            resident, process = await self._pool.acquire(offer)
        except UserError as error:  # its text is about the model and the machine, so it may be logged
            raise ApiError(503, f"{offer.id} did not load. {error}", code="model_not_loaded") from None
        if keep_alive is not None:
            resident.keep_alive = keep_alive
        return resident, process

    async def _pass_on(self, offer: Offer, scope: Scope, raw: bytes, body: Json, send: Send) -> None:
        for _ in range(2):  # a process may have died too recently for the pool to know
            resident, process = await self._acquire(offer, _keep_alive_in(body))
            try:
                check = partial(self._retire_if_failing, resident, process)
                return await forward(process, scope, await _body_for(process, offer, raw, body), send, check)
            except UnreachableError:
                self._pool.retire(resident, "Its process does not answer.")
            finally:
                self._pool.release(resident)
        raise ApiError(502, f"The process of {offer.id} ends as soon as it has loaded. See `llama logs`.")

    async def _retire_if_failing(self, resident: Resident, process: ModelProcess) -> None:
        """An engine that has failed never recovers. The check goes on even if the client leaves."""

        async def check() -> None:
            if await threads.run_on(threads.HEALTH, process.is_failing):
                self._pool.retire(resident, "It can't generate.")

        await asyncio.shield(check())

    async def _load_or_unload(self, offer: Offer, keep_alive: float | None) -> str:
        if keep_alive != 0:
            resident, _ = await self._acquire(offer, keep_alive)
            self._pool.release(resident)
            return "load"
        if loaded := self._pool.residents.get(offer.id):
            self._pool.retire(loaded, "A client asked for that.")
            await self._pool.wait_until_gone(loaded)
        return "unload"

    async def generate(self, request: Request) -> Response:
        scope, path = request.scope, request.scope["path"]
        raw, body = await _read(request)
        in_path = request.path_params.get("model", "").removesuffix("/versions/1")
        asked = in_path or body.get("model")
        offer = await self._find(asked)
        entry_of(scope).model = offer.id

        async def only_load(send: Send) -> None:
            reason = await self._load_or_unload(offer, _keep_alive_in(body))
            reply = OllamaWriter(str(asked), path == "/api/chat").loaded() | {"done_reason": reason}
            await json_response(reply)(scope, request.receive, send)

        if path in _PROMPT_FIELDS and not body.get(_PROMPT_FIELDS[path]) and not body.get("suffix"):
            return _WhileClientWaits(only_load)
        return _WhileClientWaits(lambda send: self._pass_on(offer, scope, raw, body, send))

    async def _described(self, asked: object) -> Offer:
        offer = await self._find(asked)
        resident = self._pool.residents.get(offer.id)
        info: ProviderInfo
        if resident and resident.process:
            info = resident.process.info
        else:
            info = await threads.run_on(threads.COSTLY, lambda: self._host.describe(offer))
        return replace(offer, info=info)

    @staticmethod
    def _card(offer: Offer) -> Json:
        card = model_card(replace(offer.info, model=offer.id), offer.name)
        card["llama_wizard"] |= {"model": offer.info.model, "digest": offer.digest}
        return card

    async def list_models(self, request: Request) -> Response:
        return json_response(model_list([self._card(offer) for offer in await self._offers()]))

    async def show_model(self, request: Request) -> Response:
        return json_response(self._card(await self._described(request.path_params["model"])))

    async def tags(self, request: Request) -> Response:
        return json_response(
            {"models": [ollama.tag(each.info, each.id, self._started) for each in await self._offers()]}
        )

    async def show(self, request: Request) -> Response:
        _, body = await _read(request)
        offer = await self._described(body.get("model") or body.get("name"))
        return json_response(ollama.description(offer.info, self._started))

    async def processes(self, request: Request) -> Response:
        entries = [
            ollama.process(process.info, each.offer.id, _expiry(each) or ollama.NEVER)
            for each, process in self._loaded()
        ]
        return json_response({"models": entries})

    async def reports(self, request: Request) -> Response:
        """For `llama ps`."""
        reports = []
        for each in list(self._pool.residents.values()):
            report: Json = {"state": "starting", "model": each.offer.info.model}
            if each.process:
                report = await threads.run_on(threads.HEALTH, each.process.report)
                report["state"] = "stopping" if each.is_retired else "busy" if each.requests else "ready"
                report["expires_at"] = (expiry := _expiry(each)) and expiry.isoformat()
            reports.append(report | {"name": each.offer.id})
        return json_response(reports)


def _fixed(content: Json) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        return json_response(content)

    return answer


def create_front(host: Host, api_key: str | None, config: ServerConfig) -> Starlette:
    front = _Front(host)
    routes = [
        *(Route(path, front.generate, methods=["POST"]) for path in _FORWARDED),
        *(Route(f"{prefix}/models", front.list_models) for prefix in _OPENAI_PREFIXES),
        *(Route(f"{prefix}/models/{{model:path}}", front.show_model) for prefix in _OPENAI_PREFIXES),
        Route("/api/tags", front.tags),
        Route("/api/show", front.show, methods=["POST"]),
        Route("/api/ps", front.processes),
        Route("/api/version", _fixed({"version": ollama.API_VERSION})),
        Route("/v1/processes", front.reports),
        Route("/v1/version", _fixed({"version": __version__})),
        Route("/v1/health", _fixed({"status": "OK"})),
        *(Route(path, _fixed({"status": "ok"})) for path in ("/health", "/v2/health/live", "/v2/health/ready")),
    ]
    return guarded_app(routes, api_key, config)
