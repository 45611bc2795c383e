"""A variant's own network, losses and augmentation, given as Python objects or as import paths."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module, invalidate_caches
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from freqseg.errors import FreqsegError
from freqseg.studies.digests import hash_import_path, hash_object

_IMPORT_PATH = re.compile(r"(\w+\.)*\w+:(\w+\.)*\w+")


class Part(BaseModel):
    """A callable, or its import path as `module:attribute`, with keyword arguments."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    path: Any
    arguments: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def expand_shorthand(cls, content: Any) -> Any:
        if isinstance(content, tuple | list) and len(content) == 2:
            return {"path": content[0], "weight": content[1]}
        return content if isinstance(content, dict | Part) else {"path": content}

    @model_validator(mode="after")
    def validate_path(self) -> Self:
        if not (callable(self.path) or (isinstance(self.path, str) and _IMPORT_PATH.fullmatch(self.path))):
            raise ValueError(
                'expected an import path such as "my_models:build_unet", or a callable. '
                "A built-in network is the setting network.name"
            )
        return self

    def hash_code(self, directory: Path) -> str:
        if not isinstance(self.path, str):
            return hash_object(self.path)
        module_name, attribute = self.path.split(":")
        return hash_import_path(module_name, attribute, directory)

    def load(self, *, instantiate: bool) -> Any:
        """Return the callable with `arguments` bound. With `instantiate`, a class is called with them."""
        # An instance is copied, so that no run sees the state that another left in it.
        target = _import_object(self.path) if isinstance(self.path, str) else deepcopy(self.path)
        if not (instantiate and isinstance(target, type)):
            return partial(target, **self.arguments) if self.arguments else target
        try:
            return target(**self.arguments)
        except TypeError as error:
            raise FreqsegError(f"Cannot create {self.path}: {error}. Correct its arguments.") from error


class WeightedPart(Part):
    weight: Annotated[float, Field(ge=0)] = 1.0


@dataclass(frozen=True)
class Parts:
    """The parts of one variant. `directory` is searched first for their modules."""

    directory: Path
    network: Part | None = None
    losses: Mapping[str, WeightedPart] = field(default_factory=dict)
    augment: Part | None = None

    @property
    def by_key(self) -> dict[str, Part]:
        losses = {f"losses.{name}": loss for name, loss in self.losses.items()}
        parts = {"network": self.network, "augment": self.augment} | losses
        return {key: part for key, part in parts.items() if part}

    def hash_code(self) -> dict[str, str]:
        return {key: part.hash_code(self.directory) for key, part in self.by_key.items()}

    def describe_arguments(self) -> dict[str, Any]:
        """Return all that determines the parts apart from their code, as JSON values."""
        return {
            key: [
                part.path if isinstance(part.path, str) else None,
                hash_object(tuple(sorted(part.arguments.items()))),
                getattr(part, "weight", None),
            ]
            for key, part in self.by_key.items()
        }

    @contextmanager
    def load(self) -> Iterator[dict[str, Any]]:
        """Yield the `network`, `losses` and `augment` arguments of `train`."""
        with _import_from(self.directory, enabled=any(isinstance(p.path, str) for p in self.by_key.values())):
            yield {
                "network": self.network and self.network.load(instantiate=False),
                "losses": {n: (loss.load(instantiate=True), loss.weight) for n, loss in self.losses.items()},
                "augment": self.augment and self.augment.load(instantiate=True),
            }


@contextmanager
def _import_from(directory: Path, *, enabled: bool) -> Iterator[None]:
    """Import from `directory` first, and from source, so that the code that runs is the code that was hashed.

    Its modules are removed from `sys.modules` on exit, and those that the caller had imported are restored.
    """
    if not enabled:
        yield
        return

    def pop_modules() -> dict[str, Any]:
        names = [
            name
            for name, module in list(sys.modules.items())
            if (package := name.partition(".")[0]) not in ("freqseg", "__main__", "__mp_main__")
            and isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
            and file.startswith((f"{directory / package}.py", f"{directory / package}{os.sep}"))
        ]
        return {name: sys.modules.pop(name) for name in names}

    previous_modules, previous_flag = pop_modules(), sys.dont_write_bytecode
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True  # A .pyc file hides an edit of the same size within the same second.
    invalidate_caches()
    try:
        yield
    finally:
        pop_modules()
        sys.modules.update(previous_modules)
        sys.path.remove(str(directory))
        sys.dont_write_bytecode = previous_flag


def _import_object(path: str) -> Any:
    module_name, attribute = path.split(":")
    try:
        target = attrgetter(attribute)(import_module(module_name))
    except Exception as error:  # A user's module can raise anything on import.
        raise FreqsegError(
            f"Cannot import {path}: {type(error).__name__}: {error}. "
            "Its module must be beside the study file, or installed."
        ) from error
    if not callable(target):
        raise FreqsegError(f"{path} must be a function, class or module, got {type(target).__name__}.")
    return target
