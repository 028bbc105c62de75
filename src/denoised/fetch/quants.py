"""Chooses a model's files among those of a repository, by the name of their quantisation."""

import re

from denoised.errors import StartupError

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_PART = re.compile(r"-\d{5}-of-(\d{5})$")
_HELPER = re.compile(r"mmproj|imat(rix)?$|(^|/)imatrix[^/]*$", re.IGNORECASE)
_IMATRIX_NOTE = re.compile(r"(Q\d\w*?)[._-]imat(rix)?$", re.IGNORECASE)


def choose(names: list[str], quant: str | None) -> list[str]:
    """Returns the parts of the model that `quant` names, which may be a file's name."""
    models: dict[str, list[str]] = {}
    for name in _weights(names):
        models.setdefault(_stem(name), []).append(name)
    if quant and quant.lower().endswith(".gguf"):
        return models.get(_stem(quant), [])
    wanted_quants = (quant,) if quant else _DEFAULT_QUANTS
    for wanted in wanted_quants:
        pattern = re.compile(rf"(^|[./_-]){re.escape(wanted)}$", re.IGNORECASE)
        matching = [stem for stem in models if pattern.search(stem) or pattern.search(_label(stem))]
        if matching:
            return models[min(matching, key=len)]  # "Q4_K_M", not "UD-Q4_K_M"
    if len(models) == 1 and not quant:
        return next(iter(models.values()))
    return []


def choose_projector(names: list[str]) -> str | None:
    """Returns a projector's file, in F16 if there is one."""
    found = [name for name in names if re.search(r"mmproj.*\.gguf$", name, re.IGNORECASE)]
    in_f16 = [name for name in found if re.search(r"(?<!b)f16", name, re.IGNORECASE)]
    return min(in_f16 or found, default=None)


def is_whole(parts: list[str]) -> bool:
    """Whether these are all the parts of a model."""
    if not parts:
        return False
    numbered = _PART.search(parts[0][: -len(".gguf")])
    return not numbered or len(parts) == int(numbered[1])


def no_such_file(repository: str, quant: str | None, names: list[str]) -> StartupError:
    offered = sorted({re.split(r"[.-]", _label(_stem(name)))[-1] for name in _weights(names)})
    if offered:
        advice = f"choose one of its quantisations with -hf REPO:QUANT: {', '.join(offered)}"
    else:
        advice = "use a repository of GGUF conversions"
    return StartupError(f"{repository} has no {quant or _DEFAULT_QUANTS[0]} GGUF file; {advice}")


def _weights(names: list[str]) -> list[str]:
    """Returns the GGUF files, except vision projectors and importance matrices."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted(name for name in files if not _HELPER.search(_label(_stem(name))))


def _stem(name: str) -> str:
    """Returns a file's name without `.gguf`, and without its number as one of several parts."""
    return _PART.sub("", name[: -len(".gguf")])


def _label(stem: str) -> str:
    """Strips an `-imat` or `-imatrix` suffix that follows the quant's name."""
    return _IMATRIX_NOTE.sub(r"\1", stem)
