"""Image decoding and encoding, and atomic file output."""
