"""Video that cannot be read twice: an RTSP stream, or a pipe on standard input."""

from collections.abc import Iterator

import av

from ...errors import InputError
from ..records import ColourMatrix, Decoded
from .file import FORMATS, LIMIT, Video

STANDARD_INPUT = "pipe:0"
_SILENCE_S = 5  # after which an RTSP source is lost
_PROMPT = {"fpsprobesize": "0"}  # it starts once it knows the size, and does not wait to measure the rate
# Each allows only its own protocols, so neither a playlist nor a session's description can lead to a file.
_PIPE = {"format_whitelist": ",".join(sorted({*FORMATS, "nut", "yuv4mpegpipe", "mjpeg", "jpeg_pipe"}))}
_RTSP = {"format_whitelist": "rtsp", "rtsp_transport": "tcp", "allowed_media_types": "video"}


def stream_frames(address: str, matrix: ColourMatrix | None = None) -> Iterator[Decoded]:
    """Yields the frames of `STANDARD_INPUT` or an RTSP address. No error quotes it, as it may hold a password."""
    if address == STANDARD_INPUT:
        options, timeout = _PIPE | {"protocol_whitelist": "pipe"}, None
    else:
        options, timeout = _RTSP | {"protocol_whitelist": "tcp,tls,rtp"}, _SILENCE_S
    try:
        with av.open(address, "r", options=LIMIT, container_options=options | _PROMPT, timeout=timeout) as container:
            video = Video(container, lacks_its_end=False)
            yield from video.as_rgb(((index, *timed) for index, timed in enumerate(video.timed(()))), matrix)
    except av.FFmpegError as error:
        if isinstance(error, av.ExitError):
            raise InputError(f"it sent nothing for {_SILENCE_S} seconds") from None
        if isinstance(error, av.InvalidDataError):
            raise InputError("it is damaged, or not a video stream in a known format") from None
        raise InputError((error.strerror or "it failed").lower()) from None
