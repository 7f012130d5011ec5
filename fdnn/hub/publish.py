"""Publishing a repository: check the access and the visibility, stage exactly the files to upload, upload."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id
from PIL import Image

from ..errors import FDNNError, NoFaceError
from ..io.images import EXAMPLES_DIRECTORY, make_image_grid, save_image, to_float_tensor
from ..io.metadata import Metadata
from ..models.pretrained import CONFIG_NAME, MODEL_REGISTRY, WEIGHTS_NAME
from .cards import CARD_EXAMPLES, EXAMPLE_IMAGE_NAME, LICENSE_NAME, make_model_card, make_model_license

type RepoType = Literal["model", "dataset", "space"]

EXAMPLE_FACE_SIZE = 256
HTTP_ERROR_MESSAGES = {
    401: "The Hub rejected the token. Run `hf auth login` with a token that has write access.",
    402: "The Hub requires a paid plan for this, as for a Gradio Space on a CPU. Upgrade, or use --static.",
    403: "The token has no write access to this repository. Check the user name and the token's permissions.",
    429: "The Hub's rate limit is reached. Wait a few minutes; running the same command again is safe.",
}


class PublishableModel(Protocol):
    """The part of a pipeline that publishing uses."""

    @property
    def config(self) -> Any: ...

    @classmethod
    def from_pretrained(cls, name: Path, /, *, backend: str) -> Self: ...

    def get_components(self) -> Mapping[str, Any]: ...

    def save_pretrained(self, directory: Path, /) -> object: ...

    def destylize(self, image: Path, /, *, face_size: int, max_faces: int, force: bool) -> Any: ...


@dataclass(frozen=True)
class PushTarget:
    """A repository that `check_push_access` has approved. `info` is None if it does not exist yet."""

    api: HfApi
    repo_type: RepoType
    repo_id: str
    public: bool
    info: Any

    def upload(
        self,
        stage_files: Callable[[Path], None],
        delete_patterns: Sequence[str],
        commit_message: str | None = None,
        **create_options: Any,
    ) -> str:
        """Uploads what `stage_files` writes to a directory, and returns the repository's URL.

        `delete_patterns` match the files of an earlier push that this one supersedes. `create_options` go to
        `create_repo`.
        """
        repository: dict[str, Any] = {"repo_id": self.repo_id, "repo_type": self.repo_type}
        with tempfile.TemporaryDirectory() as staging_directory:
            stage_files(Path(staging_directory))
            with translate_hub_errors():
                url = self.api.create_repo(**repository, private=not self.public, exist_ok=True, **create_options)
                self.api.upload_folder(
                    **repository,
                    folder_path=staging_directory,
                    delete_patterns=list(delete_patterns),
                    commit_message=commit_message or f"Upload the {self.repo_type} with fdnn",
                )
                if self.public and self.info and self.info.private:
                    self.api.update_repo_settings(**repository, private=False)
        return str(url)


def check_push_access(
    repo_type: RepoType, repo_id: str, *, public: bool = False, token: str | None = None
) -> PushTarget:
    """Raises `FDNNError` without a valid token, or if the repository is public and `public` is False."""
    try:
        validate_repo_id(repo_id)
    except ValueError as error:
        raise FDNNError(f"{repo_id!r} is not a repository id such as USER/NAME. {error}") from error
    if not (token := token or get_token()):
        raise FDNNError("There is no Hub token. Run `hf auth login`, or set HF_TOKEN to a token with write access.")
    api = HfApi(token=token)
    with translate_hub_errors():
        user_name = api.whoami()["name"]
        if "/" not in repo_id:  # otherwise the query below would be about another owner's repository
            repo_id = f"{user_name}/{repo_id}"
        try:
            info = api.repo_info(repo_id, repo_type=repo_type)
        except RepositoryNotFoundError:
            info = None
    if info and not info.private and not public:
        raise FDNNError(
            f"{repo_id} is already public, so anyone could download this upload. "
            "Add --public (in Python, private=False) if that is intended, or choose another name."
        )
    return PushTarget(api, repo_type, repo_id, public, info)


@contextmanager
def translate_hub_errors() -> Iterator[None]:
    try:
        yield
    except FDNNError:
        raise
    except HfHubHTTPError as error:
        status_code = error.response.status_code
        default_message = f"The Hub returned HTTP {status_code}: {error}\nRunning the same command again is safe."
        raise FDNNError(HTTP_ERROR_MESSAGES.get(status_code, default_message)) from error
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        raise FDNNError(f"The upload failed ({error}). Check the connection; running it again is safe.") from error


def copy_files(paths: Iterable[Path], source_directory: Path, output_directory: Path) -> None:
    """Copies `paths`, keeping their location relative to `source_directory`."""
    for path in paths:
        output_path = output_directory / path.relative_to(source_directory)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, output_path)


def stage_model(model: PublishableModel, repo_id: str, output_directory: Path) -> None:
    """Writes the whole pipeline directory, its model card, its license and an example image."""
    model.save_pretrained(output_directory)
    # The saved copy is in eval mode and on the CPU, whatever the state of `model`.
    example_image = _make_example_image(model.from_pretrained(output_directory, backend="torch"))
    if example_image:
        save_image(example_image, output_directory / EXAMPLE_IMAGE_NAME, Metadata().mark_synthetic())
    component_configs = {name: component.config for name, component in model.get_components().items()}
    card = make_model_card(repo_id, model.config.results, component_configs, example_image is not None)
    (output_directory / "README.md").write_text(card, "utf-8")
    (output_directory / LICENSE_NAME).write_text(make_model_license(component_configs), "utf-8")


def _make_example_image(model: PublishableModel) -> Image.Image | None:
    """Returns the faces of CARD_EXAMPLES above their restorations, or None if the model's detector misses one."""
    paths = [EXAMPLES_DIRECTORY / "paintings" / name for name in CARD_EXAMPLES]
    try:
        faces = [model.destylize(path, face_size=EXAMPLE_FACE_SIZE, max_faces=1, force=True).faces[0] for path in paths]
    except NoFaceError:
        return None
    return make_image_grid([to_float_tensor(x.crop for x in faces), to_float_tensor(x.restored for x in faces)])


def push_model(
    model: PublishableModel,
    repo_id: str,
    *,
    public: bool = False,
    token: str | None = None,
    commit_message: str | None = None,
) -> str:
    """Uploads a pipeline with all its components, and returns the repository's URL."""
    target = check_push_access("model", repo_id, public=public, token=token)
    names = {network_class.component_name for network_class in MODEL_REGISTRY.values()}
    component_paths = [f"{name}/{filename}" for name in names for filename in (CONFIG_NAME, WEIGHTS_NAME)]
    delete_patterns = [*component_paths, EXAMPLE_IMAGE_NAME, WEIGHTS_NAME]  # version 1 kept its weights at the root
    return target.upload(partial(stage_model, model, target.repo_id), delete_patterns, commit_message)
