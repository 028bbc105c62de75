"""Pictures in the playground."""

import pytest
from playwright.sync_api import expect

from harness.ggufs.vision import seeing_toy
from harness.pictures import in_base64, shape_on_white
from harness.server import wait_until

pytestmark = pytest.mark.slow
GIVE_FILE = """([kind, data, type]) => {
  const transfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  transfer.items.add(new File([bytes], "a-file", { type }));
  const options = { bubbles: true, cancelable: true };
  const event = kind === "paste"
    ? new ClipboardEvent(kind, { ...options, clipboardData: transfer })
    : new DragEvent(kind, { ...options, dataTransfer: transfer });
  document.getElementById("message").dispatchEvent(event);
}"""
PICTURE = in_base64(shape_on_white("circle", "red", (96, 96)))


def test_pasted_and_dropped_pictures_are_shown_and_sent(visit, serve, toy_file, tmp_path):
    model, projector = seeing_toy(toy_file, tmp_path)
    server = serve("--mmproj", projector, "--image-max-tokens", 70, "-n", 8, model=model)
    page = visit(server)
    expect(page.get_by_role("button", name="Add a picture")).to_be_visible()
    for kind in "paste", "drop", "drop":
        page.evaluate(GIVE_FILE, [kind, PICTURE, "image/png"])
    page.evaluate(GIVE_FILE, ["drop", PICTURE, "application/pdf"])
    expect(page.locator("#picture-note")).to_contain_text("a-file cannot be read")
    expect(page.locator("#pictures img")).to_have_count(3)
    page.get_by_role("button", name="Remove").first.click()
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".replay")).to_be_visible()
    expect(page.locator("#pictures img")).to_have_count(0)
    widths = page.locator(".said img").evaluate_all("all => all.map(one => one.naturalWidth)")
    assert widths == [96, 96]
    (record,) = wait_until(lambda: server.records("generation_complete"))
    assert record["tokens"]["prompt"] > 2 * 66


def test_a_model_that_cannot_see_says_so(visit, toy):
    page = visit(toy)
    page.evaluate(GIVE_FILE, ["paste", PICTURE, "image/png"])
    expect(page.locator("#picture-note")).to_contain_text("--mmproj")
    expect(page.locator("#pictures img")).to_have_count(0)
