"""/docs in Chromium, on real servers."""

import subprocess

import pytest
from playwright.sync_api import expect

import lowbit
from browser.names import MARKUP
from support.models import normal, parse
from support.repositories import ImageModel, TextModel, embedder
from support.server import LOWBIT, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

BUILT_IN = ["conv-gelu", "matmul-add", "int4-linear"]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """The built-in examples, and models that take a photograph or token ids."""
    folder = tmp_path_factory.mktemp("varied")
    for name in BUILT_IN:
        smaller = ["--out-features", "64"] * name.endswith("linear")
        subprocess.run([*LOWBIT, "example", name, *smaller, "-o", folder / f"{name}.lowbit"], check=True)
    photo = "g (float[n, 3, 224, 224] x) => (float[n, 8, 1, 1] y) { c = Conv(x, W) y = GlobalMaxPool(c) }"
    text = "g (int64[n, t] input_ids) => (float[n, t, 32] y) { y = Gather(E, input_ids) }"
    lowbit.compile(parse(photo, W=normal(8, 3, 3, 3)), folder / "photo.lowbit")
    lowbit.compile(parse(text, E=normal(50, 32)), folder / "text.lowbit")
    with Server(tmp_path_factory.mktemp("server"), folder, "--workers", 1) as running:
        yield running


def authorize(page, box, key):
    page.get_by_role("button", name="Authorize").first.click()
    dialog = page.locator(".auth-container").filter(has_text=box).first
    dialog.locator("input").fill(key)
    dialog.locator("button.authorize").click()
    dialog.get_by_role("button", name="Close").click()


def route(page, path):
    return page.locator(".opblock").filter(has=page.locator(f'[data-path="{path}"]'))


def ready_request(page, name):
    return page.locator(".opblock").filter(has=page.get_by_text(f"Run {name}", exact=True))


def execute(block, status="200"):
    """Changes nothing that the page offers."""
    block.locator(".opblock-summary-control").click()
    block.get_by_role("button", name="Execute").click()
    answer = block.locator(".live-responses-table tbody")
    expect(answer.locator(".response-col_status")).to_have_text(status)
    return answer


def test_each_model_has_a_request_that_works_and_inference_comes_first(page, varied, address):
    page.goto(f"{address(varied)}docs")
    names = sorted([*BUILT_IN, "photo", "text"])
    expect(page.locator(".opblock-tag").first).to_have_attribute("data-tag", "inference")
    expect(page.locator(".opblock-summary-description").first).to_have_text(f"Run {names[0]}")
    for name in names:
        expect(execute(ready_request(page, name))).to_contain_text(f'"model_name": "{name}"')
    assert ready_request(page, "photo").locator("textarea").input_value().count("\n") == 2


def test_the_general_routes_name_a_loaded_model(page, varied, address):
    page.goto(f"{address(varied)}docs")
    paths = varied.get("/openapi.json").ok()["paths"]
    expect(page.locator(".opblock")).to_have_count(sum(map(len, paths.values())) + len(BUILT_IN) + 2)
    for path in ("", "/infer", "/versions/{version}/infer"):
        execute(route(page, "/v2/models/{name}" + path))
    execute(route(page, "/v2/models/{name}/jobs"), "202")


@pytest.mark.parametrize(("box", "key"), [("caller_key", "calls"), ("admin_key", "all")])
def test_either_key_in_its_own_box_lists_and_runs_the_models(page, locked, address, box, key):
    page.goto(f"{address(locked)}docs")
    expect(page.get_by_text("Press Authorize and enter a key")).to_be_visible()
    expect(ready_request(page, "m")).to_have_count(0)
    authorize(page, box, key)
    for name in ("m", "lookup", MARKUP):
        execute(ready_request(page, name))
    execute(route(page, "/v2/repository/index"))
    execute(route(page, "/v2/jobs"), "200" if box == "admin_key" else "401")
    expect(page.locator("#reference img[src=x]")).to_have_count(0)


@pytest.mark.parametrize(("key", "status"), [("calls", "401"), ("all", "200")])
def test_the_key_of_the_status_page_carries_over_until_logout(page, locked, address, key, status):
    page.goto(address(locked))
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("ready")
    page.get_by_role("link", name="API", exact=True).click()
    execute(ready_request(page, "m"))
    execute(route(page, "/v2/jobs"), status)
    page.get_by_role("button", name="Authorize").first.click()
    page.get_by_text("Logout").click()
    page.reload()
    expect(page.get_by_text("Press Authorize and enter a key")).to_be_visible()
    authorize(page, "caller_key", "wrong")
    expect(page.get_by_text("The server refused that key")).to_be_visible()


def test_each_task_has_a_request_that_works_among_several_models(page, tmp_path):
    sources = [embedder(tmp_path / "a"), embedder(tmp_path / "b"), ImageModel(tmp_path / "c")]
    for source in (*sources, TextModel(tmp_path / "d", labels=["score"], limit=64)):
        lowbit.compile(source.folder, tmp_path / f"models/{source.folder.name}.lowbit", precision="fp32")
    with Server(tmp_path, "models", "--workers", 1) as server:
        page.goto(f"{server.url}/docs")
        expect(ready_request(page, "a")).to_be_visible()
        for path in ("/v1/embeddings", "/v1/classify", "/v2/rerank"):
            execute(route(page, path))
