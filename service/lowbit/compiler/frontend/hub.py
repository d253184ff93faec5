"""Names on the model hub, hf://[models/]OWNER/REPO[@REVISION][/PATH.onnx], and downloads from it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from lowbit.errors import ModelError

SCHEME = "hf://"

# A revision escapes its slashes as %2F. The hub's own references may leave them as they are.
_REPOSITORY = (
    r"(?:models/)?(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/pr/\d+|refs/convert/[^/]+|[^/]+))?"
)
_FILE = re.compile(_REPOSITORY + r"(?P<folder>(?:/[^/]+)*)/(?P<file>[^/]+)")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_LISTING_SECONDS = 30


class HubName(NamedTuple):
    repository: str
    """``OWNER/REPO``."""
    revision: str | None

    def __str__(self) -> str:
        return SCHEME + self.repository + (f"@{self.revision}" if self.revision else "")


def repository_name(address: str) -> HubName | None:
    """The repository that an address names, or None if it names a file or is not an hf:// address."""
    parts = re.fullmatch(f"{SCHEME}{_REPOSITORY}/?", address)
    return _name(parts) if parts and not address.endswith(".onnx") else None


def download(address: str, sibling: str | None = None) -> Path:
    """Fetches the model, or instead the file ``sibling``, whose path is relative to the model's folder."""
    if not (parts := _FILE.fullmatch(address.removeprefix(SCHEME))):
        raise ModelError(
            f"{address} does not name a model; write hf://OWNER/REPO or hf://OWNER/REPO/PATH.onnx."
        )
    return download_file(_name(parts), f"{parts['folder']}/{sibling or parts['file']}".removeprefix("/"))


def download_file(name: HubName, file_name: str) -> Path:
    """Fetches a file into Hugging Face's cache."""
    import huggingface_hub

    with _explaining(name.repository, f"download {file_name} from"):
        return Path(huggingface_hub.hf_hub_download(name.repository, file_name, revision=name.revision))


def list_files(name: HubName) -> tuple[HubName, set[str]]:
    """The name with its revision as a commit, and the files of that commit."""
    import huggingface_hub

    with _explaining(name.repository, "list the files of"):
        info = huggingface_hub.model_info(name.repository, revision=name.revision, timeout=_LISTING_SECONDS)
    return HubName(name.repository, info.sha), {file.rfilename for file in info.siblings or ()}


def _name(parts: re.Match[str]) -> HubName:
    return HubName(parts["repository"], unquote(parts["revision"] or "") or None)


@contextmanager
def _explaining(repository: str, action: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except GatedRepoError as error:
        raise ModelError(
            f"The repository {repository} is gated; ask for access on its page on the hub, then {_LOG_IN}"
            " with that account's token."
        ) from error
    except RepositoryNotFoundError as error:
        raise ModelError(
            f"The hub shows no repository {repository}; check the name, and if it is private, {_LOG_IN}."
        ) from error
    except Exception as error:  # The hub's errors, its HTTP library's and the disk's share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(". ")
        raise ModelError(
            f"Cannot {action} {repository} ({cause}); check the name and the connection."
        ) from error
