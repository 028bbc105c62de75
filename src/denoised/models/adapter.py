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
from denoised.runtime.gguf_file import GgufFile, read_gguf
from denoised.runtime.graph import ROPE_NEIGHBOURS
from denoised.runtime.kv_cache import Halves
from denoised.settings.text_files import read_text

_NAME = re.compile(r".*\blayers\.(\d+)\.(\w+\.\w+)\.lora_([AB])(?:\.default)?\.weight")


def with_adapter(file: GgufFile, path: Path, rope: int) -> GgufFile:
    """Returns the file with the adapter's tensors added. It converts them once, into the cache."""
    weights = path / "adapter_model.safetensors" if path.is_dir() else path
    try:
        scale = _scale(weights.with_name("adapter_config.json"))
        tensors = dict(_converted(file, weights, scale, rope))
        digest = hashlib.sha256(
            repr([(name, each.shape) for name, each in tensors.items()]).encode()
        )
        for values in tensors.values():
            digest.update(values.tobytes())
        converted = system.cache_folder() / f"draft-adapter-{digest.hexdigest()[:16]}.gguf"
        if not converted.exists():
            _write(converted, tensors)
    except (OSError, safetensors.SafetensorError, KeyError) as error:
        raise StartupError(f"cannot convert --draft-adapter {weights}: {error}") from None
    adapter = read_gguf(converted)
    base_tensors = {name: each for name, each in file.tensors.items() if ".lora_" not in name}
    return replace(file, parts=file.parts + adapter.parts, tensors=base_tensors | adapter.tensors)


def _converted(
    file: GgufFile, weights: Path, scale: float, rope: int
) -> Iterator[tuple[str, Halves]]:
    """Yields the tensors under llama.cpp's names for them, with the scale multiplied in."""
    head_size = Hyperparameters(file).head_size()
    for name, values in read_safetensors(weights):
        if not (found := _NAME.fullmatch(name)) or found[2] not in GGUF_NAMES:
            raise StartupError(
                f"--draft-adapter {weights} has {name}, which is no LoRA of a layer; "
                "use an adapter that has LoRA weights for the model's layers only"
            )
        matrix, half = f"blk.{found[1]}.{GGUF_NAMES[found[2]]}.weight", found[3].lower()
        base = file.tensors.get(matrix)
        if not base or values.ndim != 2 or values.shape[half == "a"] != base.shape[half == "b"]:
            raise StartupError(
                f"--draft-adapter {weights} is for another model: its tensor {name} matches "
                "no weight of this one; use an adapter that was trained for this model"
            )
        if half == "b":
            is_turned = found[2][-6:] in ("q_proj", "k_proj") and rope == ROPE_NEIGHBOURS
            values = scale * (paired_up(values, head_size) if is_turned else values)
        yield f"{matrix}.lora_{half}", values.astype(np.float16)


def _write(path: Path, tensors: dict[str, Halves]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        writer = gguf.GGUFWriter(unfinished := Path(folder) / path.name, "adapter")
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
