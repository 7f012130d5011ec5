"""One module and one config dataclass for each task. `registry` lists them."""
