"""Trains the network that --preset names. The same command resumes; see docs/training.md.

One device:    accelerate launch train_accelerate.py --dataset HUB_ID|DIRECTORY --output-dir DIRECTORY
Several GPUs:  accelerate launch --multi_gpu --mixed_precision bf16 train_accelerate.py --dataset ... --reuse 1
"""

from fdnn.training.cli import main

if __name__ == "__main__":
    main()
