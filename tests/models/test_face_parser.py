import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fdnn import FDNNError
from fdnn.models.face_parser import HEAD_CLASSES, FaceClass, FaceParser, FaceParserConfig, make_class_mask


def test_face_parser_returns_full_resolution_logits_within_budget():
    parser = FaceParser().eval()
    with FlopCounterMode(display=False) as counter:
        assert parser(torch.rand(1, 3, 128, 128)).shape == (1, 10, 128, 128)
    assert counter.get_total_flops() / 2 < 0.15e9
    assert sum(parameter.numel() for parameter in parser.parameters()) < 1e6


def test_face_parser_round_trips_through_save_pretrained(tmp_path):
    parser, images = FaceParser(FaceParserConfig(image_size=64)).eval(), torch.rand(2, 3, 64, 64)
    parser.save_pretrained(tmp_path)
    loaded = FaceParser.from_pretrained(tmp_path)
    assert loaded.config.image_size == 64 and torch.equal(loaded(images), parser(images))


def test_face_parser_rejects_indivisible_image_size():
    with pytest.raises(FDNNError, match="multiple of 32, not 100"):
        FaceParser(FaceParserConfig(image_size=100))


def test_head_classes_exclude_background_hat_and_clothes():
    is_head = make_class_mask(torch.arange(len(FaceClass)), *HEAD_CLASSES)
    assert [face_class.name for face_class in FaceClass if not is_head[face_class]] == ["BACKGROUND", "HAT", "CLOTHES"]
