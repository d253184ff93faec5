"""Triton's repository extension: the index, and the parameters of a load or an unload."""

from collections.abc import Mapping
from typing import Any

from lowbit.errors import InvalidInputError
from lowbit.serving.models.registry import Registry
from lowbit.serving.service import Service
from lowbit.serving.storage.discovery import parse_version
from lowbit.serving.storage.model_store import Listing

VERSION_BODY = '{"parameters": {"version": 1}}'


async def index(service: Service, only_ready: bool) -> list[dict[str, Any]]:
    """Every version of every model, loaded or not."""
    registry = service.registry
    listings = await service.repository.list_all()
    keys = {(name, version) for name, listing in listings.items() for version in listing.versions}
    keys |= {(model.name, model.version) for model in registry.models()} | registry.loading
    entries = [
        index_entry(registry, listings.get(name) or Listing(name), version) for name, version in sorted(keys)
    ]
    return [entry for entry in entries if entry["state"] == "READY" or not only_ready]


def index_entry(registry: Registry, listing: Listing, version: int) -> dict[str, Any]:
    name, found = listing.name, listing.versions.get(version)
    model = registry.loaded(name, version)
    loading = model is None and (name, version) in registry.loading
    reason = (model and model.pool.down_reason) or registry.failures.get((name, version), "")
    if model is None and not loading and not reason:
        reason = "unloaded" if version in listing.state.unloaded else "not loaded"
    return {
        "name": name,
        "version": str(version),
        "state": "READY" if model and model.ready else "LOADING" if loading else "UNAVAILABLE",
        "reason": reason.encode(errors="backslashreplace").decode(),
        "default": registry.defaults.get(name) == version,
        "pinned": registry.pinned(name) == version,
        "staged": listing.state.staged.get(version),
        "uploaded": found.uploaded if found else loading,
        "digest": model.bundle.digest if model else None,
        "precision": model.manifest.precision if model else None,
        "size_bytes": model.bundle.size_bytes if model else None,
    }


def version_parameter(parameters: Mapping[str, Any]) -> int | None:
    """The version to load or unload, or None for all. Anything else is refused, and not ignored."""
    for name in parameters.keys() - {"version", "unload_dependents"}:  # tritonclient always sends the second
        raise InvalidInputError(f"lowbit does not support the parameter {name!r}; send only {VERSION_BODY}.")
    if "version" not in parameters:
        return None
    if (version := parse_version(str(given := parameters["version"]))) is None:
        raise InvalidInputError(f"The parameter version is {given!r}; pass a positive whole number.")
    return version
