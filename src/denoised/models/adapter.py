"""Reads a draft adapter: a LoRA in PEFT's layout, which applies to the draft pass only."""

import hashlib
import json
import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import safetensors

from denoised.errors import StartupError
from denoised.host import system
from denoised.models.checkpoints import GGUF_NAMES, finish_gguf, paired_up, read_safetensors
from denoised.models.hyperparameters import Hyperparameters
from denoised.runtime.gguf_file import GgufFile, StoredTensor, read_gguf
from denoised.runtime.graph import ROPE_NEIGHBOURS
from denoised.runtime.kv_cache import Halves
from denoised.settings.text_files import read_text
from denoised.steps.arrays import Floats

_NAME = re.compile(
    r".*\blayers\.(?P<layer>\d+)\.(?P<module>\w+\.\w+)\.lora_(?P<half>[AB])(?:\.default)?\.weight"
)


def with_adapter(file: GgufFile, path: Path, rope: int) -> GgufFile:
    """Returns the file with the adapter's tensors added. They are converted once, and cached."""
    weights = path / "adapter_model.safetensors" if path.is_dir() else path
    try:
        scale = _scale(weights.with_name("adapter_config.json"))
        tensors = dict(_converted(file, weights, scale, rope))
        converted = system.cache_folder() / f"draft-adapter-{_digest(tensors)}.gguf"
        if not converted.exists():
            _write(converted, tensors)
    except (OSError, safetensors.SafetensorError, KeyError) as error:
        raise StartupError(f"cannot convert --draft-adapter {weights}: {error}") from None
    adapter = read_gguf(converted)
    base_tensors = {name: tensor for name, tensor in file.tensors.items() if ".lora_" not in name}
    return replace(file, parts=file.parts + adapter.parts, tensors=base_tensors | adapter.tensors)


def _converted(
    file: GgufFile, weights: Path, scale: float, rope: int
) -> Iterator[tuple[str, Halves]]:
    """Yields the tensors under llama.cpp's names for them, with the scale multiplied in."""
    head_size = Hyperparameters(file).head_size()
    for name, values in read_safetensors(weights):
        match = _NAME.fullmatch(name)
        if not match or match["module"] not in GGUF_NAMES:
            raise StartupError(
                f"--draft-adapter {weights} has {name}, which is no LoRA of a layer; "
                "use an adapter that has LoRA weights for the model's layers only"
            )
        module = match["module"]
        half = match["half"].lower()
        matrix = f"blk.{match['layer']}.{GGUF_NAMES[module]}.weight"
        base = file.tensors.get(matrix)
        if not base or not _fits(values, half, base):
            raise StartupError(
                f"--draft-adapter {weights} is for another model: its tensor {name} matches "
                "no weight of this one; use an adapter that was trained for this model"
            )
        if half == "b":
            if module.endswith(("q_proj", "k_proj")) and rope == ROPE_NEIGHBOURS:
                values = paired_up(values, head_size)
            values = scale * values
        yield f"{matrix}.lora_{half}", values.astype(np.float16)


def _fits(values: Floats, half: str, base: StoredTensor) -> bool:
    """Whether this half of a LoRA suits its matrix. A is [rank, inputs], and B [outputs, rank]."""
    if values.ndim != 2:
        return False
    inputs, outputs = base.shape[:2]
    if half == "a":
        return bool(values.shape[1] == inputs)
    return len(values) == outputs


def _digest(tensors: dict[str, Halves]) -> str:
    shapes = [(name, values.shape) for name, values in tensors.items()]
    digest = hashlib.sha256(repr(shapes).encode())
    for values in tensors.values():
        digest.update(values.tobytes())
    return digest.hexdigest()[:16]


def _write(path: Path, tensors: dict[str, Halves]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        unfinished = Path(folder) / path.name
        writer = gguf.GGUFWriter(unfinished, "adapter")
        for name, values in tensors.items():
            writer.add_tensor(name, values)
        finish_gguf(writer)
        unfinished.replace(path)


def _scale(path: Path) -> float:
    try:
        config = json.loads(read_text(path, "--draft-adapter"))
        if config.get("alpha_pattern") or config.get("rank_pattern"):
            raise StartupError(
                f"{path} has an alpha_pattern or a rank_pattern, which denoised cannot apply; "
                "use an adapter with the same rank and alpha in every layer"
            )
        rank = math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]
        return float(config["lora_alpha"] / rank)
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError):
        raise StartupError(f"{path} must be JSON with the numbers `r` and `lora_alpha`") from None
