"""Fetches a model named hf://[models/]OWNER/REPO[@REVISION]/PATH.onnx into Hugging Face's cache."""

import re
from pathlib import Path
from urllib.parse import unquote

from lowbit.errors import ModelError

SCHEME = "hf://"

# A revision escapes its slashes as %2F. The hub's own references may leave them as they are.
_ADDRESS = re.compile(
    r"(?:models/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[^/]+|[^/]+))?"
    r"(?P<folder>(?:/[^/]+)*)/(?P<file>[^/]+)"
)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def download(address: str, sibling: str | None = None) -> Path:
    """Fetches the model, or instead the file ``sibling``, whose path is relative to the model's folder."""
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if not (parts := _ADDRESS.fullmatch(address.removeprefix(SCHEME))):
        raise ModelError(f"{address} does not name a file; write hf://OWNER/REPO/PATH.onnx.")
    repository, revision = parts["repository"], unquote(parts["revision"] or "") or None
    file_name = f"{parts['folder']}/{sibling or parts['file']}".removeprefix("/")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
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
            f"Cannot download {file_name} from {repository} ({cause}); check the name and the connection."
        ) from error
