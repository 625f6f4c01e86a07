"""The dashboard, in a real browser."""

import contextlib
import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from experiments.landscapes import FOLDER, recorded
from smarttune.calls.landscape import LandscapeCall
from smarttune.cli import main
from smarttune.core.keys import StudyKey
from smarttune.core.settings import Settings
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import Session
from smarttune.workers.simulation import SimulatedPool
from tests.made_up import ExactReplay

SUBJECT = StudyKey("matmul", "source", "a recorded H200", "triton 3.6.0", "device", {}, "", ())


def store_search(size, **options):
    found = recorded(FOLDER / "matmul.csv")
    study_key = replace(SUBJECT, key=dict.fromkeys("MNK", size), specialisation=str(size), sizes=(size,))
    call = LandscapeCall(found, f"{size}x{size}x{size}", (), study_key)
    session = Session(SimulatedPool(ExactReplay.real_clock))
    return session.submit(call, Settings(15, seed=0), SearchOptions(**options)).result().result


@pytest.fixture
def serve():
    processes = []

    def start(*arguments):
        command = [sys.executable, "-m", "smarttune", "dashboard", "--port", "0", *arguments]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        line = processes[-1].stdout.readline()
        assert {each.laddr.ip for each in psutil.Process(processes[-1].pid).net_connections()} == {"127.0.0.1"}
        return line, re.search(r"http://\S+", line)[0]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def browser():
    if not shutil.which("chromedriver") and not os.environ.get("CI"):
        pytest.skip("needs Chromium and its driver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    flags = "headless", "no-sandbox", "disable-dev-shm-usage", "disable-background-networking", "no-proxy-server"
    for flag in (*flags, "window-size=1500,1100", "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def until(browser, script):
    from selenium.webdriver.support.wait import WebDriverWait

    return WebDriverWait(browser, 60, 0.2).until(lambda _: browser.execute_script(f"return {script}"))


def column(browser, heading):
    at = f"[...document.querySelectorAll('thead th')].findIndex(cell => /^\\w+ {heading}\\b/.test(cell.innerText))"
    cells = "[...document.querySelectorAll('tbody tr')].map(row => row.cells[at].innerText)"
    return until(browser, f"(at => at >= 0 && {cells})({at})")


def test_studies_graphs_and_sortable_columns(serve, browser, empty_store):
    trials = store_search(2048).trials
    line, address = serve()
    assert line.startswith("1 study at")
    store_search(512)
    files = {path: path.read_bytes() for path in empty_store.rglob("*.journal")}

    browser.get(address)
    until(browser, "document.body.innerText.includes('matmul(M=2048, N=2048, K=2048)')")
    until(browser, "document.body.innerText.includes('matmul(M=512, N=512, K=512)') || location.reload()")

    browser.get(f"{address}dashboard/studies/0")
    drawn = "[...document.querySelectorAll('.js-plotly-plot')].filter(plot => plot.id.includes('{}'))[0]?.{}"
    valid = sum(trial.status == "ok" for trial in trials)
    assert until(browser, drawn.format("history", "querySelectorAll('.points .point').length")) == valid
    assert set(until(browser, drawn.format("importance", "data?.[0]?.y"))) == set(trials[0].config)
    assert until(browser, drawn.format("timeline", "querySelectorAll('.bars .point').length")) >= valid

    browser.get(f"{address}dashboard/studies/0/smartSelection")
    assert set(column(browser, "BLOCK_M")) <= {"16", "32", "64", "128", "256"}
    for heading in ("compile_s", "predicted_compile_s", "status", "registers", "spills"):
        button = browser.find_element("xpath", f"//th//*[@role='button'][text()='UserAttribute {heading}']")
        orders = []
        for _ in range(2):
            browser.execute_script("arguments[0].click()", button)
            values = [value if heading == "status" else float(value) for value in column(browser, heading) if value]
            assert values in (sorted(values), sorted(values, reverse=True)), heading
            orders.append(values)
        assert orders[0] != orders[1] or len({getattr(trial, heading) for trial in trials} - {None}) == 1, heading
    assert {path: path.read_bytes() for path in empty_store.rglob("*.journal")} == files


def test_a_pattern_a_users_storage_and_a_damaged_journal(serve, tmp_path, empty_store):
    store_search(512)
    store_search(1024, storage=tmp_path / "own.log")
    next(empty_store.rglob("*.journal")).with_name("bad.journal").write_text("no\njournal\n")
    assert serve()[0].startswith("1 study")
    assert serve("softmax")[0].startswith("0 studies")
    assert serve("matmul(M=1024*", "--storage", str(tmp_path / "own.log"))[0].startswith("1 study")


def test_only_its_own_pages_are_answered(serve):
    port = int(serve()[1].rstrip("/").rpartition(":")[2])

    def status(method, headers):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        body = '{"study_name": "new", "directions": ["minimize"]}' if method == "POST" else None
        connection.request(method, "/api/studies", body, {"Content-Type": "application/json", **headers})
        with contextlib.closing(connection):
            return connection.getresponse().status

    # The last two are how a browser names a forwarded port.
    own = [f"127.0.0.1:{port}", "localhost:9000", "[::1]:9000"]
    foreign = [f"other.example:{port}", "localhost.other.example", "127.0.0.1.other.example", ""]
    assert [status("GET", {"Host": host}) for host in own + foreign] == [200] * 3 + [403] * 4
    for origin in ("http://other.example", "http://localhost:3000", "null"):
        assert status("POST", {"Host": "localhost:9000", "Origin": origin}) == 403
    assert status("POST", {"Sec-Fetch-Site": "cross-site"}) == 403
    assert status("POST", {"Host": "localhost:9000", "Origin": "http://localhost:9000"}) == 201


def test_a_port_in_use_and_a_missing_file(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["dashboard", "--port", str(taken.getsockname()[1])]) == 2
    assert "choose another with --port" in capsys.readouterr().err
    assert main(["dashboard", "--storage", "missing.log"]) == 2
    assert "there is no file missing.log" in capsys.readouterr().err
