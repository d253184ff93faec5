"""The routing table: which loaded version answers a request, or why none does."""

import logging
from collections.abc import Mapping

from lowbit.errors import LowbitError
from lowbit.serving.errors import NotFoundError, NotReadyError
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.storage.discovery import parse_version

_log = logging.getLogger(__name__)

_NAMES_IN_ERRORS = 20


class RoutingTable:
    """A model's default is its pinned version, or else the highest loaded one that is not staged."""

    def __init__(self) -> None:
        self.failures: dict[tuple[str, int], str] = {}
        """Why the latest attempt to load a version failed."""
        self.loading: set[tuple[str, int]] = set()
        self.defaults: dict[str, int] = {}
        self._pins: dict[str, int | None] = {}
        self._staged: dict[str, Mapping[int, str]] = {}
        self._routes: dict[str, dict[int, ServedModel]] = {}

    def models(self, name: str | None = None) -> list[ServedModel]:
        names = sorted(self._routes) if name is None else [name]
        return [model for name in names for _, model in sorted(self._routes.get(name, {}).items())]

    def loaded(self, name: str, version: int) -> ServedModel | None:
        return self._routes.get(name, {}).get(version)

    def serves(self, name: str, version: int, digest: str | None) -> bool:
        model = self.loaded(name, version)
        return model is not None and model.ready and model.bundle.digest == digest

    def pinned(self, name: str) -> int | None:
        return self._pins.get(name)

    def set_policy(self, name: str, pinned: int | None, staged: Mapping[int, str]) -> None:
        self._pins[name], self._staged[name] = pinned, staged
        self._choose_default(name)

    def resolve(self, name: str, version: str | None = None) -> ServedModel:
        """The version for a request. Admit it before any ``await``, so that an unload waits for it."""
        if versions := self._routes.get(name):
            number = self.defaults.get(name) if version is None else parse_version(version)
            if number in versions:
                return versions[number]
        raise self._explain_absence(name, version)

    def _add_route(self, model: ServedModel) -> None:
        self._routes.setdefault(model.name, {})[model.version] = model
        self._choose_default(model.name)

    def _remove_routes(self, name: str, versions: tuple[int, ...]) -> list[ServedModel]:
        routes = self._routes.get(name, {})
        removed = [routes.pop(version) for version in versions if version in routes]
        if not routes:
            self._routes.pop(name, None)
        self._choose_default(name)
        return removed

    def _choose_default(self, name: str) -> None:
        candidates = self._routes.get(name, {}).keys() - self._staged.get(name, {}).keys()
        before = self.defaults.pop(name, None)
        if default := self.pinned(name) or max(candidates, default=None):
            self.defaults[name] = default
        if before not in (None, default):
            fields = {"event": "default", "model": name, "version": default, "previous_version": before}
            now = f"version {default}" if default else "none"
            _log.info("The default of %r is now %s", name, now, extra={"fields": fields})

    def _explain_absence(self, name: str, version: str | None) -> LowbitError:
        wanted = self.pinned(name) if version is None else parse_version(version) or -1
        if any(key[0] == name and wanted in (None, key[1]) for key in self.loading):
            return NotReadyError(f"Model {name!r} is still loading; retry shortly.")
        for (failed_name, failed_version), reason in self.failures.items():
            if failed_name == name and wanted in (None, failed_version):
                return NotReadyError(f"Model {name!r} version {failed_version} failed to load: {reason}")
        if name in self._routes and wanted is None:
            return NotFoundError(
                f"Model {name!r} has only the staged versions {sorted(self._routes[name])}; name one in the"
                " request, as in /versions/N, or load one by its number to make it the default."
            )
        if name in self._routes:
            return NotFoundError(
                f"Model {name!r} has no version {version or wanted}; it has {sorted(self._routes[name])}."
            )
        names = sorted(self._routes)
        more = " and more" if len(names) > _NAMES_IN_ERRORS else ""
        return NotFoundError(f"There is no model {name!r}; the server has {names[:_NAMES_IN_ERRORS]}{more}.")
