"""Lightning ships as up to four packages that reject each other's classes. This picks the caller's."""

import dataclasses
import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

from shardwise.engines.errors import ConfigError
from shardwise.plugins.lightning import internals

#: Those on which the tests of `internals` have run.
RELEASES = ("2.4", "2.5", "2.6")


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
        return self.private(
            internals.FABRIC_IS_INTERACTIVE if self.is_fabric else internals.TRAINER_IS_INTERACTIVE
        )

    def private(self, seam: internals.Seam) -> Any:
        return seam.of(self.module(seam.root))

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
    found = {host: importlib.import_module(host.package.partition(".")[0]).__version__ for host in hosts}
    if not (hosts := [host for host in hosts if ".".join(found[host].split(".")[:2]) in RELEASES]):
        raise ImportError(
            f"shardwise.plugins.lightning works with Lightning {RELEASES[0]} to {RELEASES[-1]}, not "
            f"{max(found.values())}. Run: pip install 'shardwise[lightning]'"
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


def recompose(instance: object, *bases: type) -> None:
    """Give `instance` a class with these bases and its present name, which is made at first use and pickles."""
    instance.__class__ = _composed(bases, type(instance).__name__, type(instance).__module__)


def with_mixin(instance: object, mixin: type) -> Any:
    """A shallow copy of `instance` whose class also inherits from `mixin`, under the same name."""
    kind = type(instance)
    mixed = _blank((mixin, kind), kind.__name__, kind.__module__)
    vars(mixed).update(vars(instance))
    return mixed


@functools.cache
def _composed(bases: tuple[type, ...], name: str, module: str) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (bases, name, module), self.__getstate__()

    return type(name, bases, {"__module__": module, "__reduce_ex__": reduce})


def _blank(bases: tuple[type, ...], name: str, module: str) -> object:
    return object.__new__(_composed(bases, name, module))
