"""Change another library's functions as its modules are imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rlvram_evidence import append_event, configuration_error

Function = Callable[..., Any]
Patch = Callable[[ModuleType], None]


def call_first(owner: Any, name: str, action: Function) -> None:
    """Make a function call `action`, with its own arguments, before it runs."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


class Patches:
    """Patches modules as they are imported, so that no process loads more than it would have."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Patch]] = {}

    def add(self, module_name: str, patch: Patch, loss: str) -> None:
        """Add an optional patch. If it fails, a note names the `loss`, and the run goes on."""

        def note(error: Exception) -> None:
            append_event({"note": f"{module_name} is not as expected ({error!r}), so {loss}."})
            print(f"rlvram: note: {loss}.", file=sys.stderr, flush=True)

        self.on_import(module_name, patch, note)

    def require(self, module_name: str, patch: Patch, loss: str) -> None:
        """Add a patch without which a label could be false. If it fails, the run ends."""

        def stop(error: Exception) -> None:
            configuration_error(
                f"{module_name} is not as expected ({error!r}), so {loss}. Use verl 0.9.1, "
                "or `rlvram measure` on the real job."
            )

        self.on_import(module_name, patch, stop)

    def on_import(self, module_name: str, patch: Patch, on_failure: Function) -> None:
        """Patch a module once it is loaded. Patches apply in order, so the last is outermost."""

        def apply(module: ModuleType) -> None:
            try:
                patch(module)
            except Exception as error:
                on_failure(error)

        if module_name in sys.modules:
            apply(sys.modules[module_name])
        else:
            self.waiting.setdefault(module_name, []).append(apply)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self.waiting else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for patch in self.waiting[name]:
                    patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
