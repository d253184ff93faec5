"""Bundles for the hf:// names that a server is started with. Each is compiled once, into the data folder.

It is kept as ``hub/OWNER/REPO[@REVISION]/REPO.lowbit``, so a later start needs no network.
"""

import asyncio
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from lowbit.bundle.reader import open_bundle
from lowbit.compiler.frontend import hub
from lowbit.errors import BundleError, InvalidInputError, ModelError
from lowbit.serving.settings import CompileLimits
from lowbit.serving.storage import files, locks
from lowbit.serving.storage.discovery import check_model_name
from lowbit.workers.compiling import CompileOrder, Progress, compile_apart

_log = logging.getLogger(__name__)


def served_paths(given: Iterable[str], data_dir: Path, limits: CompileLimits) -> tuple[Path, ...]:
    """Paths as they are, and each hf:// name as its bundle. Blocks while it compiles."""
    checked = [_check(each) for each in given]
    _refuse_namesakes(each for each in checked if isinstance(each, hub.HubName))
    return tuple(each if isinstance(each, Path) else _bundle_of(each, data_dir, limits) for each in checked)


def _check(given: str) -> Path | hub.HubName:
    if name := hub.repository_name(given):
        for part in name.repository.split("/"):
            check_model_name(part)
        return name
    path = Path(given)
    if given.startswith(("http://", "https://", hub.SCHEME)) and not given.endswith(".onnx"):
        raise InvalidInputError(f"{given} does not name a model on the hub; write hf://OWNER/REPO.")
    is_source = (path / "config.json").is_file() and not any(path.rglob("*.lowbit"))
    if is_source or given.startswith(hub.SCHEME):
        raise InvalidInputError(
            f"{given} is neither a bundle nor of the form hf://OWNER/REPO; make a bundle first, with"
            f" `lowbit compile {given} -o model.lowbit`."
        )
    return path


def _refuse_namesakes(names: Iterable[hub.HubName]) -> None:
    seen: dict[str, hub.HubName] = {}
    for name in names:
        model = name.repository.partition("/")[2]
        if (first := seen.setdefault(model, name)) != name:
            raise InvalidInputError(
                f"{first} and {name} would both be served as {model!r}; give one another name with"
                f" `lowbit compile {name} -o OTHER.lowbit`, and serve that file."
            )


def _bundle_of(name: hub.HubName, data_dir: Path, limits: CompileLimits) -> Path:
    owner, model = name.repository.split("/")
    revision = f"@{quote(name.revision, safe='')}" if name.revision else ""
    path = data_dir / "hub" / owner / (model + revision) / f"{model}.lowbit"
    if _is_bundle(path):
        return path
    with files.storing(f"the bundle of {name}"):
        files.make_folder(path.parent)
        with locks.lock_folder(path.parent, wait=True):  # Replicas that start together compile it once.
            if not _is_bundle(path):
                _compile(name, path, limits)
    return path


def _is_bundle(path: Path) -> bool:
    try:
        open_bundle(path, verify=False)
    except BundleError:
        return False
    return True


def _compile(name: hub.HubName, path: Path, limits: CompileLimits) -> None:
    stages: set[str] = set()

    def show(progress: Progress) -> None:
        if progress.stage not in stages:
            stages.add(progress.stage)
            _log.info("%s: %s", path.stem, progress.stage)

    _log.info("Compiling %s into %s, where later starts will find it", name, path)
    order = CompileOrder(
        str(name), None, str(path.absolute()), {}, limits.max_compile_memory_bytes, beside_inference=False
    )
    with tempfile.TemporaryDirectory(dir=path.parent.absolute(), prefix=".scratch-") as scratch:
        if refusal := asyncio.run(compile_apart(order, Path(scratch), show)):
            raise ModelError(refusal.message)
