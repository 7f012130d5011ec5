"""Records the checkpoint structure of each preset. It runs only in a checkout of release 0.1.0 (commit c459646):

    PYTHONPATH=. python PATH/TO/record_v1_layouts.py PATH/TO/v1_layouts.json.gz

A tensor is recorded as its shape and dtype, since the checkpoints themselves take up to 700 MB.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torchvision.models import resnet18, vgg

from fdnn.training import command, stylizer

ART = "--art fdnn/examples/portraits"
PRESET_ARGUMENTS = {
    "default": f"{ART} --size 64 --widths 16 16 24 --batch-size 4 --backbone RESNET",
    "paper": "--batch-size 2",
    "pix2pix": "--batch-size 2",
    "finder": f"{ART} --init-from shipped --batch-size 6",
    "stylizer": f"{ART} --looks 2 --size 64 --perceptual 2 --adversarial 0.1 --backbone VGG",
}

stylizer.COPY_STEPS = 0
layouts = {}
with tempfile.TemporaryDirectory() as directory:
    save_file(resnet18().state_dict(), f"{directory}/RESNET")
    layers = vgg.make_layers(vgg.cfgs["D"][:13]).state_dict()
    save_file({f"features.{key}": value for key, value in layers.items()}, f"{directory}/VGG")
    for preset, arguments in PRESET_ARGUMENTS.items():
        arguments = f"--preset {preset} --dataset fdnn/examples/photos {arguments}"
        argv = arguments.replace("--backbone ", f"--backbone {directory}/").split()
        command.main([*argv, "--max-steps", "1", "--output-dir", f"{directory}/{preset}"])
        checkpoint = torch.load(f"{directory}/{preset}/checkpoint.pt", mmap=True)
        checkpoint["settings"]["backbone"] = checkpoint["settings"]["backbone"].removeprefix(f"{directory}/")
        layouts[preset] = {"arguments": arguments, "checkpoint": checkpoint}
    text = json.dumps(layouts, default=lambda tensor: {"shape": tensor.shape, "dtype": str(tensor.dtype)[6:]})
Path(sys.argv[1]).write_bytes(gzip.compress(text.encode(), mtime=0))
