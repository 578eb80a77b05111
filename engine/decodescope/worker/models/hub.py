"""Finds a model on the Hugging Face hub, or says why it cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from decodescope.errors import DecodescopeError


def resolve_revision(model: str, revision: str | None) -> str:
    """The commit to load. Without a network, that of the copy in the cache."""
    with hub_errors(model, revision):
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name


@contextmanager
def hub_errors(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise DecodescopeError(
            f"There is no model {model}. Give a hub id (owner/name), a folder or a .gguf file."
        ) from error
    except errors.GatedRepoError as error:
        raise DecodescopeError(
            f"{model} is gated. Accept its terms on the hub, then log in with `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise DecodescopeError(f"{model} has no revision {revision}. Check its name.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise DecodescopeError(
            f"{model} has no config.json. If it holds GGUF files, name one, as in {model}:Q4_K_M."
        ) from error
    except Exception as error:
        # The hub library wraps some refusals in its "not in the cache" error, and lets some of
        # its HTTP client's own errors through.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise DecodescopeError(
                f"The model {model} was not found on the hub or on this computer. Check its "
                "name; for a private model, log in with `hf auth login`."
            ) from error
        if isinstance(error, OSError) and error.strerror:
            raise DecodescopeError(f"Cannot save {model} to the cache: {error}.") from error
        raise DecodescopeError(
            f"Cannot reach the Hugging Face hub, and {model} has not been downloaded before. "
            "Check the network connection, or give a local folder."
        ) from error
