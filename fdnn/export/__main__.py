"""Run `python -m fdnn.export` after changing the code or the weights of a bundled network."""

from ..pipeline import FDNN
from .calibration import write_int8_graphs
from .graphs import write_bundled_graphs

if __name__ == "__main__":
    print(*write_bundled_graphs(), sep="\n")
    print(*write_int8_graphs(FDNN.from_pretrained(backend="torch")), sep="\n")
