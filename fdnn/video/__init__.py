"""Face restoration and other transforms in videos and animations."""

from .destylize import destylize_video
from .transcode import transform_video

__all__ = ["destylize_video", "transform_video"]
