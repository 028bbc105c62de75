"""What the fork server imports, once, so that the commands that it forks need not."""

import gc
import importlib
import pkgutil

import denoised

_LAZY_LIBRARIES = [
    "anyio._backends._asyncio",
    "httpcore",
    "pytest",  # multiprocessing runs the parent's main script again in each child
    "uvicorn.lifespan.off",
]

for module in pkgutil.walk_packages(denoised.__path__, "denoised."):
    if module.name != "denoised.replicas":  # it needs Ray
        importlib.import_module(module.name)
for name in _LAZY_LIBRARIES:
    importlib.import_module(name)
gc.freeze()  # or each child's first collection would copy all these pages
