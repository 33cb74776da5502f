"""A library at some settings, and the search for its best ones."""

import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

# Less than this is taken for noise.
_LEAST_GAIN = 1.03


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    run: Callable[..., Any]
    """Takes the imported module first, so that importing is not timed."""
    knobs: dict[str, list[Any]] = field(default_factory=dict)
    """The values worth trying besides the default. The knobs that matter most come first."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those in capitals are environment variables, and the others keywords of `run`."""
    needs_gpu: bool = False
    presets: tuple[dict[str, Any], ...] = ()
    """Settings that are known to gain together, which turning one knob at a time could miss."""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def at(self, name: str | None = None, **settings: Any) -> "Contender":
        return replace(self, name=name or self.name, settings=self.settings | settings)

    def prepare(self) -> Callable[..., Any]:
        """In the process that measures it."""
        variables = {key: str(value) for key, value in self.settings.items() if key.isupper()}
        keywords = {key: value for key, value in self.settings.items() if key not in variables}
        os.environ.update(variables)
        return partial(self.run, importlib.import_module(self.module), **keywords)

    def tuned(self, rate_of: Callable[["Contender", float], float]) -> "Contender":
        """Tries the presets and the defaults, then turns one knob at a time, and keeps what gains.
        `rate_of` also gets the rate to beat, so that it can give up early."""
        best, best_rate = self, 0.0

        def trials() -> Iterator["Contender"]:
            yield from (self.at(**preset) for preset in (*self.presets, {}))
            for knob, values in self.knobs.items():
                yield from (best.at(**{knob: value}) for value in values)

        tried = []
        for trial in trials() if self.knobs else ():
            if trial.settings not in tried:
                tried.append(trial.settings)
                if (rate := rate_of(trial, best_rate)) > best_rate * _LEAST_GAIN:
                    best, best_rate = trial, rate
        return best
