"""The `fdnn` and `push_to_hub.py` commands."""
