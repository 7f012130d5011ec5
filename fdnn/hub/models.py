"""Publishing the output of any training run as a whole pipeline."""

from ..errors import FDNNError
from ..models.pretrained import BUNDLED_WEIGHTS_DIRECTORY, ModelSource, load_components
from ..pipeline import FDNN
from .publish import push_model


def load_publishable_model(source: ModelSource | None) -> FDNN:
    """Loads a pipeline, by default the bundled one. One network, such as a detector, replaces the bundled one."""
    config, components = load_components(BUNDLED_WEIGHTS_DIRECTORY if source is None else source, {})
    if "generator" not in components:
        _, bundled_components = load_components(BUNDLED_WEIGHTS_DIRECTORY, {})
        if unknown := sorted(components.keys() - bundled_components.keys()):
            raise FDNNError(
                f"{source} holds a {unknown[0]}, which is not part of a pipeline. Copy it with `hf upload`."
            )
        if "detector" in components:  # as with the `finder` of `FDNN.from_pretrained`
            del bundled_components["verifier"]
        components = bundled_components | components
    return FDNN(**components, config=config).eval()  # type: ignore[arg-type]


def push_model_directory(source: ModelSource | None, repo_id: str, *, public: bool = False) -> str:
    """Uploads `load_publishable_model(source)`, and returns the repository's URL."""
    return push_model(load_publishable_model(source), repo_id, public=public)
