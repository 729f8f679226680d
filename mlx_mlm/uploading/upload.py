"""``upload``: send a model to a repository of the Hugging Face Hub, in one commit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, constants, errors
from huggingface_hub.utils import validate_repo_id

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.macos import download
from mlx_mlm.common.outputs import expanded
from mlx_mlm.common.ownership import CARD
from mlx_mlm.common.settings import PathLike
from mlx_mlm.pretrained.hub_retries import HubBusy, with_retries
from mlx_mlm.pretrained.tensor_names import first_names
from mlx_mlm.uploading.card import hub_card
from mlx_mlm.uploading.files import Chosen, choose_files
from mlx_mlm.uploading.settings import UploadSettings

log = logging.getLogger(__name__)

_AGAIN = "Run the command again: large files that have arrived are not sent twice."


@dataclass(frozen=True, kw_only=True)
class Uploaded:
    """``files`` are names in the repository, and ``left_out`` the folder's other files. A dry run has no ``url``."""

    files: list[str]
    bytes: int
    left_out: list[str]
    card: str
    private: bool
    url: str | None = None


def upload(
    model: PathLike,
    repo: str,
    *,
    public: bool = UploadSettings.public,
    dry_run: bool = UploadSettings.dry_run,
    license: str | None = UploadSettings.license,
) -> Uploaded:
    """Upload the folder ``model`` to the Hub's repository ``repo``, which is OWNER/NAME. A new one is private.

    Only the model's own files go, without local paths. The folder is not changed. A repository that is public
    already is refused without ``public``. The token is that of ``hf auth login``, or of HF_TOKEN.
    """
    settings = UploadSettings(public=public, dry_run=dry_run, license=license)
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise MlxMlmError(f"{repo!r} cannot be a repository's name. Give OWNER/NAME, such as ann/my-model.") from None
    chosen = choose_files(expanded(model))
    result = _with_card(chosen, repo, settings)
    if settings.dry_run:
        return result
    if constants.HF_HUB_OFFLINE:
        raise MlxMlmError("HF_HUB_OFFLINE forbids uploading. Unset it, or add --dry-run.")
    download([file for file in chosen.files.values() if isinstance(file, Path)], str(model))
    api = HfApi()
    with _hub_errors_explained(repo):
        repo, private = _repository(api, repo, chosen, public=settings.public)
        result = _with_card(chosen, repo, settings)  # The Hub adds the owner to a name that has none.
        files = chosen.files | {CARD: result.card.encode()}
        additions = [CommitOperationAdd(name, files[name]) for name in result.files]
        with_retries(lambda: api.create_commit(repo, additions, commit_message="Upload with mlx-mlm"))
    return replace(result, private=private, url=f"{api.endpoint}/{repo}")


def _with_card(chosen: Chosen, repo: str, settings: UploadSettings) -> Uploaded:
    card = hub_card(chosen, repo, settings.license)
    files = chosen.files | {CARD: card.encode()}
    size = sum(file.stat().st_size if isinstance(file, Path) else len(file) for file in files.values())
    return Uploaded(files=sorted(files), bytes=size, left_out=chosen.left_out, card=card, private=not settings.public)


def _repository(api: HfApi, repo: str, chosen: Chosen, *, public: bool) -> tuple[str, bool]:
    """Create the repository unless it exists. Returns its full name, and whether it is private."""
    try:
        return with_retries(lambda: api.create_repo(repo, private=not public)).repo_id, not public
    except errors.HfHubHTTPError as error:
        # A token may be allowed to write to a repository, and not to create one.
        if error.response.status_code not in (401, 402, 403, 409):
            raise
        refusal = error
    try:
        if "/" not in repo:
            repo = f"{with_retries(api.whoami)['name']}/{repo}"
        info = with_retries(lambda: api.model_info(repo))
    except errors.HfHubHTTPError:
        raise refusal from None
    if not (info.private or public):
        raise MlxMlmError(
            f"{repo} exists, and is public, so anyone could download the model. Nothing was sent. "
            "Add --public, choose another name, or make it private in its settings on the Hub."
        )
    if info.private and public:
        log.warning("%s is private, and stays so. Its settings on the Hub can publish it, with its history.", repo)
    earlier = {file.rfilename for file in info.siblings or ()} - {*chosen.files, CARD, ".gitattributes"}
    if earlier:
        log.warning("%s has other files, which stay there: %s.", repo, first_names(sorted(earlier)))
    return info.id, bool(info.private)


@contextmanager
def _hub_errors_explained(repo: str) -> Iterator[None]:
    try:
        yield
    except MlxMlmError:
        raise
    except HubBusy as error:
        raise MlxMlmError(f"The upload to {repo} did not finish, because {error}.") from None
    except Exception as error:  # Which errors a connection raises depends on the client's HTTP library.
        if isinstance(error, OSError) and error.errno and error.filename:
            raise
        cause = error if hasattr(error, "response") else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = str(getattr(cause, "server_message", None) or cause).strip().partition("\n")[0][:300]
        if isinstance(error, ValueError) and status:  # The client checks the card with the Hub.
            message = f"The Hub refuses the model card. Correct the header of {CARD}, or --license. {error}"
        elif status in (401, 403, 404):
            message = (
                f"The Hub does not let you write to {repo} ({reason}). Check the owner's name, and sign in with "
                "`hf auth login` and a token that may write."
            )
        elif status:
            message = f"The Hub refuses the upload to {repo}, with HTTP {status}: {reason}"
        else:
            message = f"The upload to {repo} was interrupted ({reason or type(cause).__name__}). {_AGAIN}"
        raise MlxMlmError(message) from None
