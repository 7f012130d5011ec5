"""The package's version. It is a literal because a Space and a plain clone have no distribution metadata."""

__version__ = "0.2.0"
