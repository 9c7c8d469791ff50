"""Video files, read frame by frame through FFmpeg."""

from .file import video_contents, video_frames

__all__ = ["video_contents", "video_frames"]
