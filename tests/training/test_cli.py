import re
import shlex

import pytest

from fdnn import FDNN, FDNNError
from fdnn.training.cli import main, parse_config
from fdnn.training.metadata import format_command
from fdnn.training.tasks.registry import TASKS
from tests.helpers import ROOT


def parse_arguments(arguments):
    return parse_config(["--dataset", "user/faces", *shlex.split(arguments)])


def list_documented_commands():
    text = "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))).replace("\\\n", " ")
    return re.findall(r"accelerate launch .*train_accelerate\.py (.*)", text)


@pytest.mark.parametrize("arguments", list_documented_commands())
def test_documented_command_parses(arguments):
    assert parse_config(shlex.split(arguments.replace("PRESET", "paper"))).datasets


def test_flags_set_fields_over_preset_defaults():
    config = parse_arguments("--preset paper --art a b --minutes 1.5 --average 0.9 --streaming")
    assert (config.art_datasets, config.max_minutes, config.ema_decay, config.streaming) == (("a", "b"), 1.5, 0.9, True)
    assert (config.batch_size, config.adversarial_weight, config.step_limit) == (32, 0.01, None)
    assert parse_arguments("").step_limit == 20_000


def test_perceptual_flag_sets_a_field_of_the_chosen_task():
    assert parse_arguments("--perceptual 3").perceptual_weight == 3
    assert parse_arguments("--preset stylizer --looks 2 --art a --perceptual 3").style_weight == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--preset paper --perceptual 1", "--preset paper does not take --perceptual 1"),
        ("--preset finder --teacher shipped", "--preset finder does not take --teacher"),
        ("--looks 2", "--preset default does not take --looks"),
        ("--batch-size 0", "--batch-size cannot be 0. Give a positive"),
        ("--adversarial -1", "--adversarial cannot be -1.0. Give a non-negative"),
        ("--learning-rate nan", "--learning-rate cannot be nan"),
        ("--widths 16 0", "--widths cannot be 0"),
        ("--average 2", "--average cannot be 2.0. Give at most 1"),
        ("--microast microast.safetensors", "Add --art"),
        ("--stylizers runs/art --size 32", "--size 32 is too small for --stylizers"),
        ("--preset stylizer --looks 2 --push-to-hub me/art", "have no stylizer"),
        ("--streaming --num-workers 2", "--num-workers 2 needs random access"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(FDNNError, match=message):
        parse_arguments(arguments)


@pytest.mark.parametrize("preset", TASKS)
def test_help_lists_exactly_the_flags_of_the_preset(preset, capsys):
    with pytest.raises(SystemExit):
        parse_config(["--preset", preset, "--help"])
    config_class = TASKS[preset].config_class
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert flags == ["--preset", *map(config_class.get_flag, config_class.get_options())]


def test_recorded_command_reproduces_the_config_without_local_paths(tmp_path):
    config = parse_arguments("--art a b --streaming --widths 8 16 --perceptual 0 --teacher shipped --max-steps 5")
    assert parse_config(shlex.split(format_command(config))[3:]) == config
    command = format_command(parse_arguments(f"--teacher {tmp_path}/first --output-dir {tmp_path}/second"))
    assert "--teacher first" in command and str(tmp_path) not in command


def test_missing_dataset_error_shows_a_working_command(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="--dataset") as error:
        main([])
    command = next(line for line in str(error.value).splitlines() if "accelerate launch" in line)
    monkeypatch.chdir(ROOT)
    main([*shlex.split(command)[3:], "--output-dir", str(tmp_path), "--max-steps", "1", "--batch-size", "2"])
    assert FDNN.from_pretrained(tmp_path).generator.config.training[-1]["steps"] == 1
