"""Publishes to the Hugging Face Hub, privately unless --public is given; see docs/publishing.md.

python push_to_hub.py model USER/NAME [--source DIRECTORY]
python push_to_hub.py dataset USER/NAME --source DIRECTORY
python push_to_hub.py space USER/NAME [--model USER/NAME] [--static | --hardware NAME]
"""

from pathlib import Path

from fdnn.cli.push import main

if __name__ == "__main__":
    main(Path(__file__).parent)
