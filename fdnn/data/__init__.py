"""Datasets as aligned faces and labeled artworks. docs/data.md describes the columns."""
