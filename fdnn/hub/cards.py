"""The README.md of a model, a dataset and a Space on the Hub."""

from collections.abc import Iterable, Mapping
from typing import Any

from huggingface_hub import CardData, RepoCard

from ..evaluation.report import MetricRows, format_metrics_table
from ..version import __version__

LICENSE_NAME, EXAMPLE_IMAGE_NAME = "LICENSE.md", "example.jpg"
# File in examples/paintings: its credit.
CARD_EXAMPLES = {
    "vermeer.jpg": "Vermeer's *Girl with a Pearl Earring*",
    "velazquez.jpg": "Velázquez's *Juan de Pareja*",
    "goya.jpg": "Goya's *Self-Portrait*",
}
# Substring of a dataset's name: its credit and terms.
DATASET_TERMS = {
    "celeba": "CelebA (Liu et al. 2015): non-commercial research, no redistribution",
    "ffhq": "FFHQ (Karras, Laine and Aila 2019): CC BY-NC-SA 4.0",
    "fairface": "FairFace (Kärkkäinen and Joo 2021): CC BY 4.0",
    "utkface": "UTKFace (Zhang, Song and Qi 2017): non-commercial research",
}
LICENSE_AND_LIMITATIONS = """## License and limitations
The code is MIT. Weights are bound by the terms of their training data. The weights bundled with `fdnn`, and any
fine-tuned from them, were trained on research-only data and are for **non-commercial use**.
Their `paintings` are People-Art (Westlake, Cai and Hall 2016) and WikiArt reproductions,
their `painted_faces` MetFaces (Karras et al. 2020), WikiArt and museum reproductions,
and their `sketches` FS2K (Fan et al. 2022). The face parser's masks are CelebAMask-HQ's (Lee et al. 2020).
The face detector and verifier also saw iCartoonFace (Zheng et al. 2020), PACS (Li et al. 2017), caricatures and
animation frames, and the verifier DiceBear avatars and the Noto, Fluent, Twemoji, EmojiOne and OpenMoji emoji.
The photo classifier also saw the Wikipedia photos of IMDB-WIKI (Rothe et al. 2015), PASCAL VOC 2012 (Everingham et
al. 2015), Flickr8k (Hodosh et al. 2013), PACS and caricatures.

An output is a plausible guess, **not evidence of who someone is**. Do not use it to identify anyone.
A style erases skin color, so the network estimates it, and can be wrong for anyone.
It works on small crops, and does worse on profiles, cartoons and styles far from its training distribution.
"""


def _format_card(metadata: dict[str, Any], *sections: str) -> str:
    body = "\n\n".join(section.strip() for section in sections if section)
    return f"---\n{CardData(**metadata).to_yaml()}\n---\n\n{body}\n"


def _get_dataset_terms(dataset_name: str) -> str:
    matches = (terms for keyword, terms in DATASET_TERMS.items() if keyword in dataset_name.lower())
    return next(matches, f"`{dataset_name}`: see its own terms")


def _format_training_run(run: Mapping[str, Any]) -> str:
    return (
        f"{run['image_count']:,} images in {run['minutes']} minutes, on {run['processes']} x {run['device']}:\n"
        f"```\n{run['command']}\n```"
    )


def _format_training_data(component_configs: Mapping[str, Any]) -> str:
    names = (name for config in component_configs.values() for run in config.training for name in run["data"])
    lines = [f"- {terms}" for terms in dict.fromkeys(map(_get_dataset_terms, names))]
    return "\n".join(["## Training data", *(lines or ["No training run is recorded."])])


def _make_dataset_metadata(splits: Iterable[str]) -> dict[str, Any]:
    data_files = [{"split": split, "path": f"data/{split}-*.parquet"} for split in splits]
    return {
        "task_categories": ["image-to-image"],
        "tags": ["faces", "fdnn"],
        "configs": [{"config_name": "default", "data_files": data_files}],
    }


def make_model_license(component_configs: Mapping[str, Any]) -> str:
    return f"{LICENSE_AND_LIMITATIONS}\n{_format_training_data(component_configs)}\n"


def make_model_card(
    repo_id: str,
    results: Mapping[str, MetricRows],
    component_configs: Mapping[str, Any],
    has_example_image: bool = False,
) -> str:
    """Describes a pipeline: its `results`, and the data and training runs that each component's config records."""
    metadata = {
        "library_name": "fdnn",
        "license": "other",
        "license_name": "training-data-terms",
        "license_link": LICENSE_NAME,
        "pipeline_tag": "image-to-image",
        "tags": ["faces", "destylizer"],
    }
    example_section = (
        f"![Three portraits above, and the restored faces below]({EXAMPLE_IMAGE_NAME})\n\n"
        f"This model's output for {', '.join(CARD_EXAMPLES.values())}. All three are in the public domain."
    )
    result_sections = [f"### {title}\n{format_metrics_table(rows)}" for title, rows in results.items()]
    components_by_run: dict[str, list[str]] = {}  # components that were trained together record the same runs
    for name, config in component_configs.items():
        if runs_text := "\n\n".join(map(_format_training_run, config.training)):
            components_by_run.setdefault(runs_text, []).append(f"`{name}`")
    training_sections = [f"### {', '.join(names)}\n{runs_text}" for runs_text, names in components_by_run.items()]
    return _format_card(
        metadata,
        "# FDNN\nFrom a painted, sketched or filtered portrait back to a photograph, "
        'after "Face Destylization" (Shiri et al. 2017).',
        example_section if has_example_image else "",
        f"In a clone of the fdnn repository, at version {__version__} or later (the `fdnn` on PyPI is unrelated):"
        "\n```\npip install .\n```",
        f'```python\nfrom fdnn import FDNN\n\nresult = FDNN.from_pretrained("{repo_id}").destylize("portrait.jpg")\n'
        'result.image.save("photo.png")\n```',
        f"Components: {', '.join(f'`{name}`' for name in component_configs)}.",
        "## Results",
        *(result_sections or ["None are recorded. `fdnn evaluate --record TITLE` adds them."]),
        _format_training_data(component_configs),
        *(["## Training", *training_sections] if training_sections else []),
        LICENSE_AND_LIMITATIONS,
    )


def make_dataset_card(settings: Mapping[str, Any], row_counts: Mapping[str, int]) -> str:
    """Describes a paired dataset from its stored `settings` and the number of rows in each split."""
    split_rows = [
        f"| {split} | {row_count:,} | {', '.join(settings['test_styles' if split == 'test' else 'styles'])} |"
        for split, row_count in row_counts.items()
    ]
    return _format_card(
        _make_dataset_metadata(row_counts),
        f"# Stylized faces and their photographs\nMade by `fdnn make-dataset`, format version "
        f"{settings['format_version']}. Each row is a face aligned to the FFHQ template, "
        f"{settings['size']} x {settings['size']} pixels, as PNG.",
        "\n".join(["| Split | Pairs | Styles |", "|---|---|---|", *split_rows]),
        "The columns are `stylized`, `photo`, `style`, `seen` (whether the train split has that style), "
        "and `group` where the source has it.",
        f"## Source and terms\nThe faces, and their terms, are those of {_get_dataset_terms(settings['source'])}. "
        "They were cropped and stylized. A trained stylizer brings its own terms.",
    )


def make_imported_dataset_card(row_counts: Mapping[str, int], source_card: str | None) -> str:
    """Describes a user's own pairs. Their `source_card` is kept, except for the fields that describe its files."""
    metadata = _make_dataset_metadata(row_counts)
    if source_card is not None:
        card = RepoCard(source_card, ignore_metadata_errors=True)
        fields = {key: value for key, value in card.data.to_dict().items() if key not in ("configs", "dataset_info")}
        return _format_card(metadata | fields, card.text)
    split_rows = [f"| {split} | {row_count:,} |" for split, row_count in row_counts.items()]
    return _format_card(
        metadata,
        "# Stylized faces and their photographs\nPairs for training fdnn. No source or terms are recorded.",
        "\n".join(["| Split | Pairs |", "|---|---|", *split_rows]),
    )


def make_space_card(configuration: Mapping[str, Any], model_id: str | None) -> str:
    """Returns the card of a Space, whose metadata holds its `configuration`: the SDK and that SDK's settings."""
    metadata = {
        "title": "FDNN",
        "emoji": "🖼️",
        "colorFrom": "indigo",
        "colorTo": "yellow",
        "short_description": "From a painted or sketched portrait back to a photograph",
        **configuration,
        "models": [model_id] if model_id else None,
    }
    introduction = "# FDNN\nAdd a painted, sketched or filtered portrait, and get a photo-like face of the same person."
    return _format_card(metadata, introduction, LICENSE_AND_LIMITATIONS)
