"""Stylization of photos, as batched tensor operations on any device.

Images are N x 3 x H x W in [0, 1]. A style is a function `(images, rng) -> images`. All randomness comes from the
`Rng` argument, so its key fixes the output. No function here synchronizes a GPU with the host, except those that
load files or return PIL images.
"""
