"""`smarttune dashboard` and `smarttune show --plot`: looking at stored studies."""

import copy
import json
import re
import threading
import time
from collections.abc import Callable, Iterable
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from optuna.storages import InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from smarttune.core.config import counted, format_config
from smarttune.core.errors import InputError, TuningError
from smarttune.core.libraries import import_extra, quiet_optuna
from smarttune.report.picture_file import PictureFile
from smarttune.report.sheet import draw_sheet
from smarttune.store.format import store_root
from smarttune.store.studies import StudyReader

HOST = "127.0.0.1"
# A forwarded port has another number. Any other name may be that of a web page which has pointed it at this machine.
_OWN_NAME = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
REFRESH_SECONDS = 2.0
_COLUMNS = ("status", "compile_s", "predicted_compile_s", "registers", "spills", "shared_bytes", "error")


class Mirror:
    """A copy of all studies in one storage, as the dashboard needs. Edits in the dashboard never reach the store."""

    def __init__(self, reader: StudyReader) -> None:
        self.storage = InMemoryStorage()
        self._reader = reader
        self._lock = threading.Lock()
        self._refreshed = -REFRESH_SECONDS

    def refresh(self) -> None:
        with self._lock, quiet_optuna():
            if time.monotonic() < self._refreshed + REFRESH_SECONDS:
                return
            for study in self._reader.changed():
                try:
                    number = self.storage.get_study_id_from_name(study.name)
                except KeyError:
                    number = self.storage.create_new_study([StudyDirection.MINIMIZE], study.name)
                    self.storage.set_study_system_attr(number, "study:metric_names", ["ms"])
                    for name in ("device", "compiler", "timer", "key"):
                        self.storage.set_study_user_attr(number, name, study.identity.get(name))
                for finalist in (study.attributes.get("finals") or [])[:1]:
                    self.storage.set_study_user_attr(number, "winner", format_config(finalist["config"]))
                for trial in study.frozen[self.storage.get_n_trials(number) :]:
                    self.storage.create_new_trial(number, _for_display(trial))
            self._refreshed = time.monotonic()


def _for_display(trial: FrozenTrial) -> FrozenTrial:
    shown = copy.copy(trial)
    record = trial.user_attrs
    columns = {name: record[name] for name in _COLUMNS if name in record}
    shown.user_attrs = {name: round(value, 3) if type(value) is float else value for name, value in columns.items()}
    if "error" in record:
        shown.user_attrs["error"] = str(record["error"]).partition("\n")[0][:200]
    if record.get("config", {}).keys() - trial.params.keys():
        # The parameters lack any value that the study's distribution cannot hold, so the whole config is shown.
        shown.user_attrs["config"] = format_config(record["config"])
    return shown


def _is_from_own_page(request: dict[str, Any]) -> bool:
    """Another site may link to the dashboard, but may neither read it under its own name nor send it anything."""
    host = request.get("HTTP_HOST", "")
    if not _OWN_NAME.fullmatch(host):
        return False
    if request.get("HTTP_ORIGIN", f"http://{host}").lower() != f"http://{host}".lower():
        return False
    is_own_site = request.get("HTTP_SEC_FETCH_SITE", "none") in ("none", "same-origin")
    return is_own_site or request["REQUEST_METHOD"] in ("GET", "HEAD")


def make_application(mirror: Mirror) -> Callable[..., Iterable[bytes]]:
    inner = import_extra("optuna_dashboard", "dashboard").wsgi(mirror.storage)

    def application(request: dict[str, Any], respond: Callable[..., object]) -> Iterable[bytes]:
        if not _is_from_own_page(request):
            respond("403 Forbidden", [("Content-Type", "text/plain")])
            return [f"The dashboard answers only its own pages, at {HOST} or localhost.\n".encode()]
        path = request["PATH_INFO"]
        if path.startswith("/api/studies"):
            mirror.refresh()
        if request["REQUEST_METHOD"] != "GET" or not re.fullmatch(r"/api/studies/\d+/?", path):
            answer: Iterable[bytes] = inner(request, respond)
            return answer
        # The page can sort by status, but optuna-dashboard's server marks only columns of numbers as sortable.
        statuses: list[str] = []
        study = json.loads(b"".join(inner(request, lambda status, *_: statuses.append(status))))
        for column in study.get("union_user_attrs", ()):
            column["sortable"] |= column["key"] == "status"
        respond(statuses[0], [("Content-Type", "application/json")])
        return [json.dumps(study).encode()]

    return application


class _Server(ThreadingMixIn, WSGIServer):
    """An HTTP server with a thread for each request."""

    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    """A request handler that logs nothing."""

    def log_message(self, *_: object) -> None:
        return


def serve(kernel: str, storage: str | None, port: int) -> None:
    mirror = Mirror(StudyReader(kernel, storage))
    application = make_application(mirror)
    mirror.refresh()
    try:
        server = make_server(HOST, port, application, _Server, _QuietHandler)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {HOST}:{port} ({error}); choose another with --port") from None
    with server:
        count = len(mirror.storage.get_all_studies())
        address = f"http://{HOST}:{server.server_port}/"
        print(f"{counted(count, 'study', 'studies')} at {address} (Ctrl-C stops it)", flush=True)
        server.serve_forever()


def plot_latest(kernel: str, file: str) -> None:
    picture = PictureFile(file)
    studies = list(StudyReader(kernel).changed())
    if not studies:
        raise TuningError(f"no study fits {kernel!r} in {store_root()}: tune the kernel first, or set SMARTTUNE_DIR")
    study = studies[-1]
    figure = draw_sheet(f"{study.name} on {study.identity.get('device')}", study.timeline, study.trials, None)
    picture.save(figure, "show")
    print(f"{picture.path}: {study.name}" + (f", the latest of {len(studies)} studies" if len(studies) > 1 else ""))
