"""Fetches a model named hf://OWNER/REPO[@REVISION]/PATH.onnx into Hugging Face's cache."""

from pathlib import Path

from lowbit.errors import ModelError

SCHEME = "hf://"


def download(address: str, sibling: str | None = None) -> Path:
    """Fetches the model, or instead the file ``sibling``, whose path is relative to the model's folder."""
    import huggingface_hub

    parts = address.removeprefix(SCHEME).split("/")
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{address} does not name a file; write hf://OWNER/REPO/PATH.onnx.")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    file_name = "/".join([*parts[2:-1], sibling or parts[-1]])
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision or None))
    except Exception as error:  # The hub's errors, its HTTP library's and the disk's share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(". ")
        raise ModelError(
            f"Cannot download {file_name} from {repository} ({cause}); check the name and the connection."
        ) from error
