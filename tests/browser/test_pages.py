"""The status page and /docs in Chromium, on real servers."""

import re

import numpy as np
import pytest
from onnx import numpy_helper, parser
from playwright.sync_api import expect

import lowbit
from sdk.relay import Relay, Reply
from support import bundles
from support.server import Server, steady_load

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)"> & né #?%20'
X = np.ones((1, 3), np.float32)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        linear (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, W) }""")
    model.graph.node[0].input[1] = MARKUP
    weights = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, MARKUP))
    lowbit.compile(model, folder / f"{MARKUP}.lowbit", precision="fp8")
    bundles.scale(folder / "m.lowbit")
    (folder / "damaged.lowbit").write_bytes(b"not a bundle")
    return folder


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("open"), models, "--workers", 1) as running:
        yield running


@pytest.fixture(scope="module")
def locked(models, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("locked"), models, "--api-key", "calls", "--admin-key", "all") as up:
        yield up


def row(page, name):
    return page.locator("tbody tr").filter(has=page.get_by_text(name, exact=True))


def cell(page, name, column):
    return row(page, name).locator(f"[data-cell={column}]")


def test_the_table_says_what_the_server_says(page, server, models):
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("ready")
    expect(page.locator("tbody tr")).to_have_count(3)
    expect(cell(page, MARKUP, "precision")).to_have_text("fp8")
    expect(cell(page, MARKUP, "workers")).to_have_text("1")
    expect(cell(page, MARKUP, "size")).to_have_text(f"{server.index(MARKUP)[1]['size_bytes'] / 1e3:.0f} kB")
    expect(cell(page, MARKUP, "evidence")).to_have_text("made-up inputs")
    path = row(page, MARKUP).get_by_role("link").get_attribute("href").partition("?")[0]
    shown = float(cell(page, MARKUP, "error").inner_text().removesuffix("%")) / 100
    assert shown == pytest.approx(server.get(f"/{path}").ok()["outputs"][0]["relative_error"], rel=0.01)
    expect(cell(page, "damaged", "reason")).to_have_text(server.index("damaged")[1]["reason"])
    expect(row(page, "damaged").get_by_role("link")).to_have_count(0)


def test_names_stay_text_here_and_in_the_report(page, server):
    page.goto(server.url)
    row(page, MARKUP).get_by_role("radio").check()
    expect(page.locator("#charted")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)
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
        expect(page.locator("#throughput .legend")).to_have_text(re.compile(r"succeeded [1-9].*failed [1-9]"))
        expect(cell(page, "m", "rate")).to_have_text(re.compile("^[1-9]"))
    expect(cell(page, "m", "rate")).to_have_text("0")
    shown = float(cell(page, "m", "p50").inner_text())
    assert shown == pytest.approx(server.stats("m")["latency_ms"]["request"]["p50"], rel=0.01)
    points = page.locator("#throughput [data-series=succeeded]").get_attribute("d")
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
        server.call("DELETE", "/v2/repository/models/new/versions/2").ok()
        expect(cell(page, "new", "default")).to_have_text(["pinned"])
    expect(page.get_by_role("status")).to_have_text("unreachable")


def test_a_key_is_asked_for_kept_and_forgotten(page, locked):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(locked.url)
    expect(page.get_by_role("status")).to_have_text("key needed")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.locator("#key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_be_visible()
    page.locator("#key").fill(" calls ")
    page.keyboard.press("Enter")
    expect(cell(page, MARKUP, "evidence")).to_have_text("made-up inputs")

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
        expect(cell(page, MARKUP, "evidence")).to_have_text("made-up inputs")
        relay.play(*[Reply(502)] * 1000)
        expect(page.get_by_role("status")).to_have_text("error")
        relay.play()
        expect(page.get_by_role("status")).to_have_text("ready")
        page.get_by_role("link", name="API", exact=True).click()
        expect(page.locator(".opblock").first).to_be_visible()


def test_a_phone_does_not_scroll_sideways(page, server):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(server.url)
    expect(page.locator("#latency svg")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_docs_lists_every_route_and_calls_one_with_a_key(page, locked):
    page.goto(f"{locked.url}/docs")
    paths = locked.get("/openapi.json").ok()["paths"]
    expect(page.locator(".opblock")).to_have_count(sum(map(len, paths.values())))

    page.get_by_role("button", name="Authorize").first.click()
    dialog = page.locator(".auth-container").filter(has_text="caller_key").first
    dialog.locator("input").fill("calls")
    dialog.locator("button.authorize").click()
    dialog.get_by_role("button", name="Close").click()

    route = page.locator(".opblock").filter(has=page.locator('[data-path="/v2/models/{name}/infer"]'))
    route.locator(".opblock-summary-control").click()
    route.get_by_placeholder("name").fill("m")
    route.get_by_role("button", name="Execute").click()
    answer = route.locator(".live-responses-table tbody")
    expect(answer.locator(".response-col_status")).to_have_text("200")
    expect(answer).to_contain_text('"model_name": "m"')
