"""The status page in Chromium, on real servers."""

import json
import re
import signal
import time
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect

from browser.names import MARKUP
from sdk.relay import Relay, Reply
from support import bundles
from support.server import Server, envelope, steady_load

pytestmark = pytest.mark.slow

NOTHING = "\N{EN DASH}"
POSITIVE = re.compile(r"^[\d.,]*[1-9]")
X = np.ones((1, 3), np.float32)


def row(page, name):
    return page.locator("tbody tr").filter(has=page.get_by_text(name, exact=True))


def cell(page, name, column):
    return row(page, name).locator(f"[data-cell={column}]")


def test_the_table_says_what_the_server_says(page, server, models):
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("ready")
    expect(page.locator("tbody tr")).to_have_count(len(list(models.iterdir())))
    expect(cell(page, MARKUP, "precision")).to_have_text("fp8")
    expect(cell(page, MARKUP, "workers")).to_have_text("1")
    expect(cell(page, MARKUP, "size")).to_have_text(f"{server.index(MARKUP)[1]['size_bytes'] / 1e3:.0f} kB")
    expect(cell(page, MARKUP, "evidence")).to_have_text("synthetic inputs")
    path = row(page, MARKUP).get_by_role("link").get_attribute("href").partition("?")[0]
    shown = float(cell(page, MARKUP, "error").inner_text().removesuffix("%")) / 100
    assert shown == pytest.approx(server.get(f"/{path}").ok()["outputs"][0]["relative_error"], rel=0.01)
    expect(cell(page, "damaged", "reason")).to_have_text(server.index("damaged")[1]["reason"])
    expect(row(page, "damaged").get_by_role("link")).to_have_count(0)


def test_names_stay_text_here_and_in_the_report(page, server):
    page.goto(server.url)
    row(page, MARKUP).get_by_role("radio").check()
    expect(page.locator("#charted")).to_contain_text(MARKUP)
    expect(page.locator("main img:not(#try-preview)")).to_have_count(0)
    row(page, MARKUP).get_by_role("link", name="Report").click()
    expect(page).to_have_url(re.compile("format=html$"))
    expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_the_charts_follow_the_traffic(page, server):
    page.goto(server.url)
    line = re.compile(r"L.*L")
    with steady_load(lambda: (server.infer("m", {"x": X}), server.infer("m", {})), clients=1):
        expect(page.locator("#charted")).to_have_text("m, version 1")
        for series in ("p50", "p95", "p99"):
            expect(page.locator(f"#latency [data-series={series}]")).to_have_attribute("d", line)
        expect(page.locator("#throughput .legend")).to_have_text(re.compile(r"requests [1-9].*failed [1-9]"))
        expect(cell(page, "m", "rate")).to_have_text(POSITIVE)
        expect(cell(page, "m", "state")).to_have_text("ready")
    expect(cell(page, "m", "rate")).to_have_text("0")
    expect(cell(page, "m", "p50")).to_have_text(NOTHING)
    points = page.locator("#throughput [data-series=requests]").get_attribute("d")
    heights = [float(y) for y in re.findall(r"[ML]\S+ ([\d.]+)", points)]
    assert min(heights) < 0.7 * heights[-1]  # y runs down: the line rose, and is back on the axis


def test_versions_come_and_go_without_a_reload(page, tmp_path):
    with Server(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("#empty")).to_be_visible()
        for factor in (1, 2):
            server.upload("new", bundles.scale(tmp_path / "new.lowbit", factor)).ok()
        expect(cell(page, "new", "default")).to_have_text(["", "default"])
        expect(page.locator("#empty")).to_be_hidden()
        server.change("new", "load", version=1).ok()
        expect(cell(page, "new", "evidence").last).not_to_be_empty()
        server.change("new", "unload", version=2).ok()
        expect(cell(page, "new", "evidence").last).to_be_empty()
        server.call("DELETE", "/v2/repository/models/new/versions/2").ok()
        expect(cell(page, "new", "default")).to_have_text(["pinned"])
    expect(page.get_by_role("status")).to_have_text("unreachable")


def test_a_key_is_asked_for_kept_and_forgotten(page, locked):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(locked.url)
    expect(page.get_by_role("status")).to_have_text("key needed")
    expect(page.locator("#refused")).to_be_hidden()
    page.locator("#key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#refused")).to_be_visible()
    page.locator("#key").fill(" calls ")
    page.keyboard.press("Enter")
    expect(cell(page, MARKUP, "evidence")).to_have_text("synthetic inputs")

    page.reload()
    row(page, MARKUP).get_by_role("link", name="Report").click()
    expect(page.frame_locator("iframe").get_by_role("heading", level=1)).to_contain_text(MARKUP)
    page.get_by_role("button", name="Close").click()
    page.get_by_role("button", name="Forget key").click()
    expect(page.locator("#key")).to_be_visible()
    assert not any("calls" in url for url in urls)


def test_the_page_works_behind_a_prefix_and_recovers(page, server):
    with Relay(server, prefix="/tools/lowbit") as relay:
        page.goto(f"{relay.url}/")
        expect(cell(page, MARKUP, "evidence")).to_have_text("synthetic inputs")
        relay.play(*[Reply(502)] * 1000)
        expect(page.get_by_role("status")).to_have_text("error")
        expect(cell(page, MARKUP, "state")).to_have_text("unknown")
        relay.play()
        expect(page.get_by_role("status")).to_have_text("ready")
        expect(cell(page, MARKUP, "state")).to_have_text("ready")
        page.get_by_role("link", name="API", exact=True).click()
        expect(page.locator(".opblock").first).to_be_visible()


def test_latency_is_that_of_the_last_seconds_however_many_requests_came_before(page, server, address):
    def slow_request():
        """Takes at least 200 ms, as its body comes late."""
        body = json.dumps(envelope({"x": X})).encode()
        connection = server.begin("POST", "/v2/models/m/infer", headers={"Content-Length": len(body)})
        time.sleep(0.25)
        connection.send(body)
        server.finish(connection).ok()

    page.goto(address(server))
    for _ in range(600):  # More than the slow ones, until long after this test has given up.
        server.infer("m", {"x": X}).ok()
    with steady_load(slow_request, clients=1):
        expect(cell(page, "m", "p50")).to_have_text(re.compile(r"^[2-9]\d\d$"))
        expect(page.locator("#latency .legend")).to_have_text(re.compile(r"p50 [2-9]\d\d"))


def test_a_model_whose_every_request_fails_does_not_look_idle(page, server, address):
    with steady_load(lambda: server.infer("lookup", bundles.lookup_feeds(99)), clients=1):
        page.goto(address(server))
        expect(cell(page, "lookup", "state")).to_have_text("failing")
        expect(cell(page, "lookup", "state")).to_have_class("badge bad")
        expect(cell(page, "lookup", "failed")).to_have_text(POSITIVE)
        expect(cell(page, "lookup", "reason")).to_have_text(re.compile("calls failed: inference_failed"))
        expect(cell(page, MARKUP, "state")).to_have_text("ready")
    server.infer("lookup", bundles.lookup_feeds(1)).ok()
    expect(cell(page, "lookup", "state")).to_have_text("ready")


def test_jobs_are_counted(page, server, address):
    def job(index):
        return server.result(server.submit("lookup", bundles.lookup_feeds(index)).ok(202))

    page.goto(address(server))
    with steady_load(lambda: job(99), clients=1):
        expect(cell(page, "lookup", "failed")).to_have_text(POSITIVE)
        expect(cell(page, "lookup", "state")).to_have_text("failing")
    with steady_load(lambda: job(1).ok(), clients=1):
        expect(cell(page, "lookup", "jobs")).to_have_text(POSITIVE)
        expect(cell(page, "lookup", "rate")).to_have_text("0")
        expect(cell(page, "lookup", "state")).to_have_text("ready")
        expect(page.locator("#throughput .legend")).to_have_text(re.compile(r"jobs [\d.]*[1-9]"))


def test_a_long_job_does_not_look_idle(page, tmp_path):
    with Server(tmp_path, bundles.slow_lookup(tmp_path / "lookup.lowbit"), "--workers", 1) as server:
        page.goto(server.url)
        expect(cell(page, "lookup", "busy")).to_have_text("0 busy")
        server.submit("lookup", bundles.lookup_feeds(0, bundles.FOREVER)).ok(202)
        expect(cell(page, "lookup", "busy")).to_have_text("1 busy")


def test_nothing_looks_current_while_the_server_hangs_or_is_down(page, tmp_path, address):
    def expect_nothing_known():
        expect(cell(page, "m", "state")).to_have_text("unknown")
        expect(page.locator(".good")).to_have_count(0)
        for column in ("workers", "rate", "p50"):
            expect(cell(page, "m", column)).to_have_text(NOTHING)
        expect(page.locator("#throughput .legend")).to_contain_text(f"requests {NOTHING}")

    with Server(tmp_path, bundles.scale(tmp_path / "m.lowbit"), "--workers", 1) as server:
        page.goto(address(server))
        with steady_load(lambda: server.infer("m", {"x": X}), clients=1):
            expect(cell(page, "m", "rate")).to_have_text(POSITIVE)
        server.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.get_by_role("status")).to_have_text("not answering")
            expect_nothing_known()
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(cell(page, "m", "state")).to_have_text("ready")
    expect(page.get_by_role("status")).to_have_text("unreachable")
    expect_nothing_known()


@pytest.mark.parametrize("width", [320, 390, 768, 1024, 1200])
def test_every_figure_is_on_a_narrow_screen(page, server, address, width):
    def off_screen():
        return page.locator("td").evaluate_all(
            """cells => cells.filter(cell => cell.getBoundingClientRect().right > innerWidth
                || cell.scrollWidth > cell.clientWidth + 1).map(cell => cell.textContent)"""
        )

    page.set_viewport_size({"width": width, "height": 740})
    page.goto(address(server))
    expect(cell(page, MARKUP, "evidence")).to_have_text("synthetic inputs")
    expect(page.locator("#latency svg")).to_be_visible()
    assert off_screen() == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    row(page, MARKUP).get_by_role("link", name="Report").click()
    expect(page.locator('td[data-label="Weight error"]')).to_be_visible()
    assert off_screen() == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def sign_in(page):
    page.locator("#key").fill("calls")
    page.keyboard.press("Enter")


def report_heading(page):
    return page.frame_locator("iframe").get_by_role("heading", level=1)


@pytest.mark.parametrize("how", [{"button": "middle"}, {"modifiers": ["ControlOrMeta"]}], ids=str)
def test_a_report_opens_in_a_new_tab_with_a_key(page, locked, address, how):
    page.goto(address(locked))
    sign_in(page)
    with page.context.expect_page() as opened:
        row(page, MARKUP).get_by_role("link", name="Report").click(**how)
    expect(report_heading(opened.value)).to_contain_text(MARKUP)
    page.get_by_role("button", name="Forget key").click()
    expect(opened.value.locator("#key")).to_be_visible()
    expect(page.locator("#key")).to_be_visible()


@pytest.mark.parametrize("version", ["", "/versions/1"])
def test_a_pasted_link_to_a_report_asks_for_the_key(page, locked, address, version):
    page.goto(f"{address(locked)}v2/models/{quote(MARKUP)}{version}/report?format=html")
    sign_in(page)
    expect(report_heading(page)).to_have_text(f"{MARKUP}, version 1")
    page.get_by_role("button", name="Close").click()
    expect(page).to_have_url(address(locked))
    page.goto(f"{address(locked)}v2/models/absent{version}/report?format=html")
    expect(page.locator("#report [role=alert]")).to_contain_text("absent")
