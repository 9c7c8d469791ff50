"""What recording does to a frame. None of it should change a grade."""

import cv2
import numpy as np

_SCREEN = (1080, 1920)


def h264(frame: np.ndarray, crf: int, preset: str = "medium") -> np.ndarray:
    """Returns an RGB frame after a round trip through x264, as a video's only frame."""
    import av  # it loads slowly, and `caption` imports this module

    height, width = frame.shape[:2]
    even = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    assert isinstance(encoder, av.VideoCodecContext) and isinstance(decoder, av.VideoCodecContext)
    encoder.height, encoder.width, encoder.pix_fmt = even.shape[0], even.shape[1], "yuv420p"
    encoder.options, encoder.thread_count, decoder.thread_count = {"crf": str(crf), "preset": preset}, 1, 1
    packets = [*encoder.encode(av.VideoFrame.from_ndarray(even, format="rgb24")), *encoder.encode(None)]
    (picture,) = [picture for packet in (*packets, None) for picture in decoder.decode(packet)]
    return np.ascontiguousarray(picture.to_ndarray(format="rgb24")[:height, :width])


def dimmed(frame: np.ndarray, exposure: float) -> np.ndarray:
    return cv2.convertScaleAbs(frame, alpha=exposure)


def with_thumbnail(frame: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns a 1080p screen with `frame` on its right, and `other` as a thumbnail at its lower left."""
    screen = np.zeros((*_SCREEN, 3), np.uint8)
    main, thumbnail = _fitted(frame, 1080, 1380), _fitted(other, 432, 520)
    top = (len(screen) - len(main)) // 2
    screen[top : top + len(main), -main.shape[1] :] = main
    screen[-20 - len(thumbnail) : -20, 20 : 20 + thumbnail.shape[1]] = thumbnail
    return screen


def _fitted(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    scale = min(height / frame.shape[0], width / frame.shape[1])
    size = (max(int(frame.shape[1] * scale), 1), max(int(frame.shape[0] * scale), 1))
    return cv2.resize(frame, size, interpolation=cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA)
