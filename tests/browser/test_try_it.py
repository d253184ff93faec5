"""The status page's "try it" panel in Chromium, and the curl commands that it shows."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

import lowbit
from support.repositories import ImageModel, TextModel, embedder, image_file, random_pixels
from support.server import Server, environment

pytestmark = pytest.mark.slow


def test_each_task_answers_on_the_page_and_through_its_curl_command(page, tmp_path):
    vectors, ranker = embedder(tmp_path / "a"), TextModel(tmp_path / "b", labels=("LABEL_0",))
    pets = ImageModel(tmp_path / "c")
    for name, model in {"vectors": vectors, "ranker": ranker, "pets": pets}.items():
        lowbit.compile(model.folder, tmp_path / f"models/{name}.lowbit", precision="fp32")

    def curl():
        command = ["bash", "-c", page.locator("#try-curl").inner_text()]
        env = environment(LOWBIT_API_KEY="calls", no_proxy="*")
        return json.loads(
            subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=True).stdout
        )

    with Server(tmp_path, "models", "--workers", 1, "--api-key", "calls") as server:
        page.goto(server.url)
        page.fill("#key", "calls")
        page.keyboard.press("Enter")
        summary, shown = page.locator("#try-summary"), page.locator("#try-scores bdi")

        page.select_option("#try-model", "vectors")
        page.fill("#try-text", "a " * 20)
        page.click("#try-send")
        expect(summary).to_contain_text("22 tokens")
        page.fill("#try-text", "red ' $fox")
        page.click("#try-send")
        first = vectors.vector("red [UNK] [UNK] fox")[0]
        expect(summary).to_contain_text(f": {first:.4f},")
        assert curl()["data"][0]["embedding"][0] == pytest.approx(first, abs=1e-5)

        page.select_option("#try-model", "ranker")
        page.fill("#try-query", "fox")
        page.fill("#try-documents", "red fox\n\ndog sun")
        page.click("#try-send")
        documents = ["red fox", "dog sun"]
        expect(shown).to_have_text(sorted(documents, key=lambda text: -ranker.logits("fox", text)[0]))
        assert [documents[each["index"]] for each in curl()["results"]] == shown.all_inner_texts()

        page.select_option("#try-model", "pets")
        (photo := tmp_path / "my; cat's.png").write_bytes(image_file(random_pixels(0)))
        page.set_input_files("#try-file", photo)
        labels = [pets.labels[index] for index in (-pets.logits(random_pixels(0))).argsort()]
        expect(shown).to_have_text(labels)
        assert [each["label"] for each in curl()["data"][0]["labels"]] == labels
        page.screenshot(path=tmp_path / "page.png", full_page=True)
