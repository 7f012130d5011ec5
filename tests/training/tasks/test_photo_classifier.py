import math
from dataclasses import replace

import pytest
import torch

from fdnn import FDNN
from fdnn.data.packs import write_pack
from fdnn.errors import FDNNError
from fdnn.io.images import EXAMPLES_DIRECTORY, to_float_tensor
from fdnn.models.efficientnet import EfficientNetBackbone
from fdnn.models.generator import Generator, GeneratorConfig
from fdnn.models.photo_classifier import PhotoClassifier
from fdnn.styles.rng import Rng
from fdnn.styles.sampler import StyleSampler
from fdnn.training.backbones import load_imagenet_backbone
from fdnn.training.context_crops import load_context_crops, sample_context_crops
from fdnn.training.tasks.photo_classifier import compute_classifier_losses
from tests.helpers import encode_to_bytes
from tests.training.helpers import assert_same_weights, load_saved_weights, make_trainer, run_training


def test_classifier_preset_starts_from_backbone_and_keeps_its_early_layers(efficientnet, tmp_path):
    arguments = ["--preset", "photo-classifier", "--backbone", efficientnet, "--batch-size", 2, "--max-steps", 2]
    backbone = run_training(tmp_path, *arguments).task.model["photo_classifier"].backbone
    load_imagenet_backbone(initial := EfficientNetBackbone(), str(efficientnet))
    assert_same_weights(backbone.get_early_layers().state_dict(), initial.get_early_layers().state_dict())
    assert not torch.equal(backbone.stages[2][0].body[0].weight, initial.stages[2][0].body[0].weight)


def test_classifier_preset_learns_and_keeps_the_other_components(tmp_path):
    initial = FDNN(Generator(GeneratorConfig(image_size=64, channels=(8, 8))), PhotoClassifier())
    initial.save_pretrained(tmp_path / "initial")
    arguments = ["--preset", "photo-classifier", "--init-from", tmp_path / "initial", "--size", 64, "--batch-size", 6]
    arguments += ["--art", EXAMPLES_DIRECTORY / "portraits", "--learning-rate", 0.02, "--max-steps", 50]
    batches = run_training(tmp_path / "run", *arguments).task.batches

    before, after = (load_saved_weights(tmp_path / name) for name in ("initial", "run"))
    assert_same_weights(after["generator"], before["generator"])
    classifier, faces = FDNN.from_pretrained(tmp_path / "run").photo_classifier, batches.load_photos(48, 99, Rng(0))
    faces = replace(faces, stylized=batches.sampler.apply_procedural(faces.photo, Rng(1)))
    with torch.no_grad():
        loss = compute_classifier_losses(classifier, faces, batches.sampler, Rng(2))["cross_entropy"]
    assert loss < 0.8 * math.log(2)  # log 2 is chance


def write_contexts(path, images, labels):
    rows = [{"image": encode_to_bytes(x), "is_photo": label} for x, label in zip(images, labels, strict=True)]
    write_pack({"train": rows}, path)
    return path


def test_context_steps_move_logits_toward_labels_and_keep_batch_norm_statistics(model, portrait, photo, tmp_path):
    images = [image.resize((224, 224)) for image in (portrait, photo)]
    pack = write_contexts(tmp_path / "contexts", images, [True, False])  # inverted, so that the bundled weights learn
    trainer = make_trainer("--preset", "photo-classifier", "--contexts", pack, "--batch-size", 4, "--max-steps", 4)
    classifier = trainer.task.model["photo_classifier"]
    assert classifier.config.context_weight == 0.5
    for index in range(3):
        trainer.step = 2 * index + 1
        trainer.train_step()
    assert classifier.training
    assert_same_weights(dict(classifier.named_buffers()), dict(model.photo_classifier.named_buffers()))
    before, after = (x.eval()(to_float_tensor(images)).diff() for x in (model.photo_classifier, classifier))
    assert after < before


@pytest.mark.parametrize("preset", ["photo-classifier", "default"])
def test_training_without_contexts_disables_them_and_freezes_early_layers(preset, resnet):
    arguments = ["--preset", preset, "--init-from", "shipped", "--art", EXAMPLES_DIRECTORY / "portraits"]
    task = make_trainer(*arguments, *(["--backbone", resnet] if preset == "default" else [])).task
    assert task.load_into_pipeline(task.model).photo_classifier.config.context_weight == 0
    assert not any(x.requires_grad for x in task.model["photo_classifier"].backbone.get_early_layers().parameters())


def test_contexts_need_both_classes_and_an_efficientnet(photo, tmp_path):
    arguments = ["--preset", "photo-classifier", "--contexts", write_contexts(tmp_path / "contexts", [photo], [True])]
    with pytest.raises(FDNNError, match="1 photos and 0 artworks"):
        make_trainer(*arguments)
    FDNN(Generator(GeneratorConfig(channels=(8, 8))), PhotoClassifier()).save_pretrained(tmp_path / "initial")
    with pytest.raises(FDNNError, match="Add --backbone"):
        make_trainer(*arguments, "--init-from", tmp_path / "initial")


def test_context_batches_do_not_depend_on_the_cache_size(portrait, photo, tmp_path):
    pack = str(write_contexts(tmp_path / "contexts", [photo, portrait, photo.rotate(90)], [True, False, True]))
    lazy, cached = (load_context_crops([pack], torch.device("cpu"), cache_bytes) for cache_bytes in (0, 1e6))
    assert [isinstance(pool, torch.Tensor) for pool in (*lazy, *cached)] == [False, False, True, True]
    sampler = StyleSampler([], None, *[torch.empty(0, 3, 128, 128)] * 2)
    assert torch.equal(*(sample_context_crops(crops, 8, sampler, Rng(0)) for crops in (lazy, cached)))
