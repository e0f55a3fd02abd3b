"""Builds the dashboard's aiohttp application."""

from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from windowfit.budget import Budget
from windowfit.dashboard import lorebooks, playground, records, replays
from windowfit.dashboard.endpoints import Form, convert_errors, create_json_handler, create_progress_handler
from windowfit.dashboard.security import add_security_headers, create_access_middleware, redirect_to_trailing_slash
from windowfit.dashboard.snippets import build_curve_snippets
from windowfit.insight import Rules
from windowfit.insight.curves import DEFAULT_RUNS_DIRECTORY, load_saved_runs
from windowfit.insight.curves.measurements import FAILURE_DESCRIPTIONS
from windowfit.store import Store

_STATIC_DIRECTORY = Path(__file__).with_name("static")
# `mimetypes` depends on the system: on Windows it can return text/plain for a script, which no browser executes.
_CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
    ".svg": "image/svg+xml",
}


def create_app(
    store: Store | None,
    *,
    host: str = "127.0.0.1",
    token: str | None = None,
    budget: Budget | None = None,
    rules: Rules | None = None,
    curves: Path | None = None,
) -> web.Application:
    """Return the dashboard, to run alone or to mount with `add_subapp`.

    `host` is the address that will be bound. Raise `InvalidSetting` if it is not loopback and there is no `token`.
    `budget` is the Playground's initial budget and has the quotas, `rules` configures alerts, and `curves` is the
    directory of saved runs. If `store` is None, the pages explain how to record calls.
    """
    budget = budget or Budget()
    app = web.Application(middlewares=[create_access_middleware(host, token), convert_errors])
    app.on_response_prepare.append(add_security_headers)
    app.add_routes(
        [
            *_build_static_routes(),
            web.get("", redirect_to_trailing_slash),  # Only matches if the app is mounted.
            web.get("/api/curves", create_json_handler(Form, lambda _: _list_runs(curves or DEFAULT_RUNS_DIRECTORY))),
            web.post("/api/fit", create_json_handler(playground.FitForm, partial(playground.preview_fit, budget))),
            web.post("/api/detect", create_json_handler(playground.FileForm, playground.detect_file_kind)),
            web.post("/api/log/open", create_json_handler(replays.LogForm, partial(replays.describe_log, budget))),
            web.post("/api/log/step", create_json_handler(replays.StepForm, partial(replays.preview_step, budget))),
            web.post(
                "/api/log/replay", create_progress_handler(replays.ReplayForm, partial(replays.replay_log, budget))
            ),
            web.post("/api/lore/open", create_json_handler(lorebooks.OpenBookForm, lorebooks.describe_book)),
            web.post("/api/lore/activate", create_json_handler(lorebooks.ActivationForm, lorebooks.preview_activation)),
            web.post("/api/lore/export", create_json_handler(lorebooks.BookForm, lorebooks.export_book)),
            *records.build_routes(store, budget, rules),
        ]
    )
    return app


def _build_static_routes() -> list[web.RouteDef]:
    files = {
        f"/static/{path.relative_to(_STATIC_DIRECTORY).as_posix()}": path for path in _STATIC_DIRECTORY.rglob("*.*")
    }
    files["/"] = files.pop("/static/index.html")
    return [web.get(url, partial(_serve_file, path)) for url, path in files.items() if path.suffix in _CONTENT_TYPES]


async def _serve_file(path: Path, request: web.Request) -> web.FileResponse:
    return web.FileResponse(path, headers={"Content-Type": _CONTENT_TYPES[path.suffix], "Cache-Control": "no-cache"})


def _list_runs(directory: Path) -> dict[str, Any]:
    runs, unreadable_files = load_saved_runs(directory)
    return {
        "runs": [run.to_dict() for run in runs],
        "unreadable": unreadable_files,
        "failure_descriptions": FAILURE_DESCRIPTIONS,
        "snippets": build_curve_snippets(directory),
    }
