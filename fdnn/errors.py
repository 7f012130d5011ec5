"""Errors that a user can cause. Each message names the cause and the remedy."""


class FDNNError(Exception):
    """Invalid input, an invalid setting, or a model that cannot be loaded."""


class NoFaceError(FDNNError):
    """No detection in the image reaches the score threshold."""
