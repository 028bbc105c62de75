"""Records the README's animation: the starter in Chromium, at the speed it really ran.

Usage: .venv/bin/python -m scripts.record_page
"""

import base64
import io
import tempfile
from itertools import pairwise
from pathlib import Path

from PIL import Image

from harness.browser import chromium
from harness.server import Server

TARGET = Path(__file__).parents[1] / "docs" / "playground.gif"
QUESTION = "What is the capital of Iceland?"
SHORTEST_FRAME, LAST_FRAME = 0.05, 3.0


def record(page):
    """Pictures, each with its time."""
    pictures, session = [], page.context.new_cdp_session(page)

    def keep(frame):
        pictures.append((frame["metadata"]["timestamp"], base64.b64decode(frame["data"])))
        session.send("Page.screencastFrameAck", {"sessionId": frame["sessionId"]})

    session.on("Page.screencastFrame", keep)
    session.send("Page.startScreencast", {"format": "png"})
    page.keyboard.type(f"{QUESTION}\n", delay=50)
    page.get_by_text("tokens a second ·").wait_for()
    page.wait_for_timeout(500)
    session.send("Page.stopScreencast")
    page.wait_for_timeout(200)  # for the last acknowledgement
    return pictures


def save(pictures):
    kept = pictures[:1]
    for picture in pictures[1:]:
        if picture[0] - kept[-1][0] >= SHORTEST_FRAME or picture is pictures[-1]:
            kept.append(picture)
    seconds = [later[0] - earlier[0] for earlier, later in pairwise(kept)] + [LAST_FRAME]
    images = [Image.open(io.BytesIO(data)).convert("RGB") for _, data in kept]
    palette = images[len(images) * 2 // 3].quantize(128)
    first, *rest = (each.quantize(palette=palette, dither=Image.Dither.NONE) for each in images)
    first.save(
        TARGET, save_all=True, append_images=rest, duration=[1000 * s for s in seconds], loop=0
    )
    print(f"{TARGET.name}: {len(images)} frames, {TARGET.stat().st_size:,} bytes")


if __name__ == "__main__":
    # One thread, so that the browser has a core to draw with.
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "-t", 1) as server,
        chromium() as browser,
    ):
        tab = browser.new_page(viewport={"width": 760, "height": 440})
        tab.goto(server.url)
        tab.get_by_text("smol-diffusion").wait_for()
        save(record(tab))
