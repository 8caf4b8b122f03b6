"""Lightning ships as up to four packages that reject each other's classes. This picks the caller's."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
from types import ModuleType
from typing import Any

from shardwise.engines.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Host:
    """One of the packages that hold a Trainer or a Fabric."""

    package: str

    @property
    def is_fabric(self) -> bool:
        return self.package.endswith("fabric")

    @property
    def is_interactive(self) -> bool:
        """Whether Lightning takes this process for a notebook, in which it only allows forking."""
        connector = "connector" if self.is_fabric else "trainer.connectors.accelerator_connector"
        return self.module(connector)._IS_INTERACTIVE

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{name}")


@functools.cache
def installed_hosts() -> list[Host]:
    """Trainers come before Fabrics, because a Trainer's accelerator is a Fabric's accelerator too."""
    packages = ["lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"]
    hosts = [Host(package) for package in packages if importlib.util.find_spec(package.partition(".")[0])]
    if not hosts:
        raise ImportError(
            "shardwise.plugins.lightning needs Lightning. Run: pip install 'shardwise[lightning]'"
        )
    return hosts


def trainer_classes(module: str, name: str) -> tuple[type, ...]:
    """The class `name` of each installed Trainer package, for `isinstance` or to inherit from."""
    return tuple(getattr(host.module(module), name) for host in installed_hosts() if not host.is_fabric)


def host_of(accelerator: object) -> Host:
    for host in installed_hosts():
        if isinstance(accelerator, host.module("accelerators").Accelerator):
            return host
    raise ConfigError(
        f"{accelerator!r} is no Lightning accelerator. Pass accelerator= to the Trainer instead."
    )


def requested_precision() -> str | None:
    """The `precision=` given to the Trainer or Fabric that is being built, if any.

    Lightning hands a strategy only the plugin that it made of this argument. By then an explicit 32 looks
    like no choice at all, and 16-mixed on a CPU looks like bf16-mixed, so conflicts could not be told.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname in ("_AcceleratorConnector.__init__", "_Connector.__init__"):
            given = frame.f_locals["precision"]
            aliases = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
            return None if given is None else aliases.get(str(given), given)
        frame = frame.f_back
    return None


def recompose(instance: object, *bases: type, name: str) -> None:
    """Make `instance` an instance of a class with these bases, which is made at first use and pickles."""
    instance.__class__ = _composed(bases, name)


@functools.cache
def _composed(bases: tuple[type, ...], name: str) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (bases, name), self.__getstate__()

    return type(name, bases, {"__module__": bases[0].__module__, "__reduce_ex__": reduce})


def _blank(bases: tuple[type, ...], name: str) -> object:
    return object.__new__(_composed(bases, name))
