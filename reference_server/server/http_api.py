"""The HTTP port: language-pair profiles and Prometheus metrics."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from reference_server.components import ServerComponents
from reference_server.errors import RpcStatusError, SetupError
from reference_server.languages import UnsupportedLanguageError
from reference_server.profiles.profile import Profile
from reference_server.profiles.registry import InvalidFieldError
from reference_server.server.grpc_server import format_address
from reference_server.translator import Pair

_MAX_BODY_BYTES = 64 * 1024
_PAIR_FIELDS = ("src_lang", "tgt_lang")


@asynccontextmanager
async def serve_http_api(components: ServerComponents, host: str, port: int) -> AsyncIterator[int]:
    """Serve until the context exits. Yields the bound port."""

    def parse_pair(fields: Mapping[str, Any]) -> Pair:
        for name in _PAIR_FIELDS:
            if not isinstance(fields.get(name, ""), str):
                raise InvalidFieldError(name, 'expected a language code, such as "en"')
        return components.text_languages.resolve(*(fields.get(name, "") for name in _PAIR_FIELDS))

    async def read_profile(request: web.Request) -> web.Response:
        pair = parse_pair(request.query)
        return _build_profile_response(pair, await components.profiles.get(pair))

    async def update_profile(request: web.Request) -> web.Response:
        # CSRF protection: any web page can POST to loopback, but browsers add Origin.
        if "Origin" in request.headers:
            return web.json_response({"error": "the Origin header is not allowed"}, status=403)
        try:
            text = (await request.read()).decode("utf-8-sig")
            body = msgspec.json.decode(text, type=dict[str, Any])
        except (UnicodeDecodeError, msgspec.DecodeError, RecursionError) as error:
            raise InvalidFieldError("body", f"expected a JSON object in UTF-8: {error}") from None
        pair = parse_pair(body)
        changes = {name: value for name, value in body.items() if name not in _PAIR_FIELDS}
        return _build_profile_response(pair, await components.profiles.update(pair, changes))

    app = web.Application(middlewares=[_handle_errors], client_max_size=_MAX_BODY_BYTES)
    app.router.add_get("/translate/profile", read_profile)
    app.router.add_post("/translate/update-profile", update_profile)
    app.router.add_get("/metrics", _export_metrics)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise SetupError(
                f"cannot listen for HTTP on {format_address(host, port)}: {error.strerror}. "
                "Change --http-port or --host"
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _build_profile_response(pair: Pair, profile: Profile) -> web.Response:
    """Use the update request's format, so that posting the response restores the profile."""
    return web.json_response(
        dict(zip(_PAIR_FIELDS, pair, strict=True)) | msgspec.structs.asdict(profile)
    )


async def _export_metrics(request: web.Request) -> web.Response:
    headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
    return web.Response(body=prometheus_client.generate_latest(), headers=headers)


@web.middleware
async def _handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (InvalidFieldError, UnsupportedLanguageError) as error:
        return web.json_response({"error": str(error), "field": error.field}, status=400)
    except RpcStatusError as error:
        return web.json_response({"error": str(error)}, status=503)
