import copy

import pytest
import torch

from fdnn import FDNN, FDNNError
from fdnn.styles.rng import Rng
from fdnn.training import unpaired
from tests.training.helpers import (
    RECONSTRUCTION_ONLY,
    assert_same_weights,
    load_saved_weights,
    make_trainer,
    run_training,
)

PAIRED_TERMS = {"pixel", "color", "gradient", "perceptual", "adversarial"}


@pytest.fixture(scope="module")
def first_run(tiny_model_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "first"
    run_training(directory, *tiny_model_arguments, "--max-steps", 1)
    return directory


def compute_losses(task, step):
    updates = task.compute_losses(step, Rng(step))
    return {name: {term: loss.item() for term, loss in losses.items()} for name, losses in updates}


def test_paintings_and_classifier_follow_their_schedules(tiny_model_arguments):
    task = make_trainer(*tiny_model_arguments).task
    first, second = ({name: set(losses) for name, losses in compute_losses(task, step).items()} for step in (0, 1))
    assert first == {"generator": PAIRED_TERMS, "discriminator": {"paired"}, "photo_classifier": {"cross_entropy"}}
    assert second == {"generator": PAIRED_TERMS | {"content"}, "discriminator": {"paired", "unpaired"}}


def test_each_loss_weight_scales_its_own_term(tiny_model_arguments):
    weights = ["--pixel-weight", 2, "--color-weight", 9, "--gradient-weight", 4, "--perceptual", 7.5]
    weights += ["--content-weight", 4.5, "--adversarial", 1.05]
    default, scaled = (
        compute_losses(make_trainer(*tiny_model_arguments, *arguments).task, 1)["generator"]
        for arguments in ([], weights)
    )
    expected = {"pixel": 2, "color": 3, "gradient": 4, "perceptual": 5, "content": 6, "adversarial": 7}
    assert {term: scaled[term] / default[term] for term in default} == pytest.approx(expected, rel=1e-5)


def test_identity_backbone_adds_the_fidelity_losses(tiny_model_arguments, edgeface):
    task = make_trainer(*tiny_model_arguments, "--identity-backbone", edgeface).task
    for step in (0, 1):  # without paintings, and with them
        losses = compute_losses(task, step)["generator"]
        assert set(losses) - {"content"} == PAIRED_TERMS | {"identity", "landmarks"}
        assert losses["identity"] > 0 and losses["landmarks"] > 0


def test_texture_backbone_adds_heads_and_gate_every_0_freezes_the_classifier(
    tiny_model_arguments, first_run, vgg16, tmp_path
):
    arguments = ["--init-from", first_run, "--texture-backbone", vgg16, "--discriminator-warmup", 0, "--gate-every", 0]
    task = run_training(tmp_path, *tiny_model_arguments, *arguments, "--max-steps", 2).task
    assert len(task.networks["discriminator"].heads) == 7
    assert_same_weights(*(load_saved_weights(directory)["photo_classifier"] for directory in (tmp_path, first_run)))
    pipeline = FDNN.from_pretrained(tmp_path)
    assert [run["steps"] for run in pipeline.generator.config.training] == [1, 2]
    assert [run["steps"] for run in pipeline.photo_classifier.config.training] == [1]


def test_teacher_replaces_the_content_loss_and_stays_frozen(tiny_model_arguments, first_run, tmp_path):
    task = run_training(tmp_path, *tiny_model_arguments, "--teacher", first_run, "--max-steps", 2).task
    assert set(compute_losses(task, 1)["generator"]) == PAIRED_TERMS | {"teacher_reconstruction", "teacher_perceptual"}
    assert_same_weights(task.teacher.state_dict(), load_saved_weights(first_run)["generator"])
    assert "--teacher first " in FDNN.from_pretrained(tmp_path).generator.config.training[-1]["command"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--teacher", "shipped", *RECONSTRUCTION_ONLY], "--adversarial above 0"),
        (["--teacher", "shipped"], "of --size 64"),
        (["--init-from", "shipped"], "--preset default --size 128"),
        (["--init-from", "shipped", "--size", 128], r"--widths is \(16, 16, 24\), but the generator"),
        (["--stylizers", "missing.safetensors"], "--stylizers missing.safetensors was not found"),
    ],
)
def test_incompatible_teacher_or_initial_model_is_rejected(tiny_model_arguments, arguments, message):
    with pytest.raises(FDNNError, match=message):
        make_trainer(*tiny_model_arguments, *arguments)


def test_discriminator_warmup_skips_the_generator_and_the_pseudo_target(tiny_model_arguments, first_run, monkeypatch):
    trainer = make_trainer(*tiny_model_arguments, "--init-from", first_run, "--discriminator-warmup", 2)
    expected = copy.deepcopy(dict(trainer.task.model.generator.named_parameters()))
    with monkeypatch.context() as patch:
        patch.delattr(unpaired, "predict_restyled")
        updated = [set(trainer.train_step()) for _ in range(2)]
    assert updated == [{"discriminator", "photo_classifier"}, {"discriminator"}]
    assert_same_weights(dict(trainer.task.model.generator.named_parameters()), expected)
    assert set(trainer.train_step()) == {"generator", "discriminator"}


def test_init_from_bundled_extends_the_training_record_and_clears_results(model, resnet, tmp_path):
    run_training(tmp_path, "--init-from", "shipped", "--backbone", resnet, "--max-steps", 2)
    continued = FDNN.from_pretrained(tmp_path)
    assert not torch.equal(continued.generator.head.weight, model.generator.head.weight)  # despite the warm-up
    assert continued.get_components().keys() == model.get_components().keys()
    assert continued.photo_classifier.config == model.photo_classifier.config  # without --art it is frozen
    *history, run = continued.generator.config.training
    assert history == model.generator.config.training and run["steps"] == 2
    assert not continued.config.results


def test_run_that_ends_within_the_warmup_is_an_error(tiny_model_arguments, first_run, tmp_path):
    with pytest.raises(FDNNError, match="before its first update of the generator"):
        run_training(tmp_path, *tiny_model_arguments, "--init-from", first_run, "--minutes", 1e-6)
    assert not (tmp_path / "config.json").exists()


def test_init_from_a_run_directory_restores_its_discriminator(tiny_model_arguments, first_run, tmp_path):
    expected = torch.load(first_run / "checkpoint.pt")["parts"]["discriminator"]
    FDNN.from_pretrained(first_run).save_pretrained(tmp_path)  # the same model without a checkpoint
    restored, fresh = (
        make_trainer(*tiny_model_arguments, "--init-from", directory, "--seed", 1).task.networks["discriminator"]
        for directory in (first_run, tmp_path)
    )
    assert_same_weights(restored.state_dict(), expected)
    assert not torch.allclose(fresh.heads[0][0].weight, expected["heads.0.0.weight"], atol=1e-2)
