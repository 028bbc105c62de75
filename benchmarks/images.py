"""DiffusionGemma's vision tower at its published shape: its time, its pauses and its memory.

Usage: .venv/bin/python -m benchmarks.images FOLDER [LAYERS]
It runs on a GPU if there is one. The weights are random, and take 1.2 GB in FOLDER.
"""

import base64
import resource
import sys
import time
from pathlib import Path

import psutil

from denoised.chat.images import GivenImage
from denoised.cli.tables import table
from denoised.host import system
from denoised.host.cpus import usable_cores
from denoised.host.footprint import MIB
from denoised.models.description import describe
from denoised.models.vision import image_memory
from denoised.runtime.devices import choose_gpus, cpu
from denoised.runtime.image_encoder import ImageEncoder
from denoised.runtime.projector import read_projector
from denoised.serving.pictures import Pictures, decode
from denoised.settings import Settings
from denoised.telemetry.logs import configure_logs
from harness.cases import DATA
from harness.ggufs.gemma import SIZES
from harness.ggufs.vision import PUBLISHED_TOWER, write_random_projector
from harness.pictures import in_base64, noise

_PART_SECONDS = 0.25
_PHOTO = 8000, 6000


def resident_mib() -> int:
    return psutil.Process().memory_info().rss // MIB


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def encode(path: Path) -> list[list[object]]:
    configure_logs("warning")
    settings = Settings()
    projector = read_projector(path, settings.image_max_tokens)
    device = [*choose_gpus([], []), cpu()][0]
    memory = image_memory(projector, device, settings)
    picture = Pictures(projector, settings).of(GivenImage(param="", data=in_base64(noise(20, 14))))
    vocabulary = describe(DATA / "toy-canvas.gguf").load_vocabulary()
    before = resident_mib()
    encoder = ImageEncoder(projector, device, memory, usable_cores())
    encoder.load(vocabulary)
    encoding = encoder.begin(picture, 0, projector.most_rows)
    turns = []
    values = None
    while values is None:
        began = time.perf_counter()
        values = encoding.advance(_PART_SECONDS)
        turns.append(time.perf_counter() - began)
    return [
        ["Device", device.name],
        [f"An image of {len(values)} tokens, s", f"{sum(turns):.1f}"],
        ["The longest turn, s", f"{max(turns):.2f}"],
        [
            "Weights and compute buffer, planned MiB",
            (projector.weight_bytes + projector.compute_bytes) // MIB,
        ],
        ["Peak of the process, beyond its start, MiB", peak_mib() - before],
    ]


def write_photo(path: Path, kind: str, mode: str) -> None:
    noise(80, 60).convert(mode).resize(_PHOTO).save(path, kind, method=0, compress_level=1)


def decode_photo(path: Path) -> list[object]:
    image = GivenImage(param="", data=base64.b64encode(path.read_bytes()).decode())
    before = resident_mib()
    began = time.perf_counter()
    decode(image, lambda *_: (912, 672), Settings().max_image_pixels)
    seconds = time.perf_counter() - began
    return [f"Decoding 48 megapixels of {path.name}", f"{seconds:.1f} s, {peak_mib() - before} MiB"]


def main(folder: str, layers: str = "27") -> None:
    """Each measurement has a process of its own, for its peak of memory."""
    path = Path(folder) / f"mmproj-{layers}.gguf"
    if not path.exists():
        tower = PUBLISHED_TOWER | {"num_hidden_layers": int(layers)}
        system.in_child(write_random_projector, path, SIZES.width, tower)
    rows = system.in_child(encode, path)
    for kind, mode in ("JPEG", "RGB"), ("PNG", "RGBA"), ("WEBP", "RGBA"):
        photo = Path(folder) / kind
        if not photo.exists():
            system.in_child(write_photo, photo, kind, mode)
        rows.append(system.in_child(decode_photo, photo))
    print(table(["Measure", "Result"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
