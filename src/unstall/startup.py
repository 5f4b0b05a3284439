"""Makes the proxy start sooner and smaller, by leaving out the parts of its libraries that it never uses."""

import gc
import os
import sys

# A turn must not wait for the first three, nor fail for want of a file descriptor to read them with. The others are
# imported in a thread, where they pause no stream.
_EAGER = ("unstall.core", "unstall.apis", "unstall.wire", "fastapi", "starlette", "jinja2")


def begin() -> None:
    """For a process whose one job is to be the proxy. From here on, its imports are lazy."""
    gc.disable()
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # It would look through every installed package.
    sys.set_lazy_imports_filter(lambda importer, name, names: not name.startswith(_EAGER))
    sys.set_lazy_imports("all")


def end() -> None:
    # What is loaded by now stays for good, and a turn leaves next to no cycles, so the collector has little to find.
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()
