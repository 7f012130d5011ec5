import math

import pytest
import torch

from fdnn import FDNN
from fdnn.models.baselines.paper import PaperGenerator
from fdnn.styles.rng import Rng
from fdnn.training.tasks.paper import get_adversarial_weight
from tests.training.helpers import assert_same_weights, make_trainer, run_training


def test_paper_lambda_decays_to_half():
    assert [get_adversarial_weight(0.01, epoch) for epoch in (0, 1, 500)] == pytest.approx([0.01, 0.00995, 0.005])


def test_paper_epoch_of_a_stream_is_its_row_count(pairs):
    task = make_trainer("--preset", "paper", "--adversarial", 0, "--streaming", dataset=pairs).task
    assert [task.get_epoch(step) for step in (1, 2, 64)] == [0, 1, 32]  # 4 rows, in batches of 2


def test_paper_ablation_lowers_the_pixel_loss_and_saves_its_last_weights(pairs, tmp_path):
    task = run_training(tmp_path, "--preset", "paper", "--adversarial", 0, "--max-steps", 10, dataset=pairs).task
    assert set(task.networks) == {"generator"} and task.get_lr_multiplier(4, 0) == pytest.approx(0.99**2)
    generator = FDNN.from_pretrained(tmp_path).generator
    assert isinstance(generator, PaperGenerator)
    torch.testing.assert_close(list(generator.parameters()), list(task.model.generator.parameters()))
    untrained = make_trainer("--preset", "paper", "--adversarial", 0, dataset=pairs).task
    before, after = (dict(each.compute_losses(0, Rng(0)))["generator"]["pixel"] for each in (untrained, task))
    assert after < before / 2


@pytest.mark.parametrize(("preset", "discriminator_loss"), [("paper", 2 * math.log(2)), ("pix2pix", math.log(2))])
def test_baseline_losses_match_the_recipe_and_the_model_loads(preset, discriminator_loss, pairs, tmp_path):
    trainer = make_trainer("--preset", preset, dataset=pairs)
    task = trainer.task
    last_layer = list(task.networks["discriminator"].modules())[-1]
    for parameter in last_layer.parameters():  # all logits are 0
        parameter.detach().zero_()
    with torch.no_grad():
        losses = dict(task.compute_losses(0, Rng(0)))
    assert list(losses) == ["discriminator", "generator"]
    assert sum(losses["discriminator"].values()).item() == pytest.approx(discriminator_loss)
    assert losses["generator"]["adversarial"].item() == pytest.approx(0.01 * math.log(2))

    trainer.train_step()
    task.save_model(trainer.ema.module, tmp_path, {"steps": 1})
    assert_same_weights(
        FDNN.from_pretrained(tmp_path).generator.state_dict(), trainer.ema.module.generator.state_dict()
    )
    (tmp_path / "generator/model.safetensors").unlink()  # pix2pix's takes 170 MB
