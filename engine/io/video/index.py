"""A video's frames and key frames, known from its packets without decoding any."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from av.container import InputContainer
from av.video.stream import VideoStream

_MAX_REORDER = 16  # frames by which H.264 and HEVC may show a frame before those decoded ahead of it


@dataclass(frozen=True)
class PacketIndex:
    """Presentation times in the stream's ticks, in display order."""

    frames: list[int]
    key_frames: list[int]

    def key_frame_for(self, ticks: int) -> int:
        """Returns the last key frame that is shown no later than that frame."""
        return self.key_frames[bisect_right(self.key_frames, ticks) - 1]


def read_index(container: InputContainer, stream: VideoStream) -> PacketIndex | None:
    """Reads the container to its end. Returns None unless each packet is plainly one frame, from a key frame on."""
    stamps, key_frames = [], []
    for packet in container.demux(stream):
        if not packet.size:
            continue
        if packet.pts is None or packet.is_corrupt or packet.is_discard:
            return None
        stamps.append(packet.pts)
        if packet.is_keyframe:
            key_frames.append(packet.pts)
    frames = sorted(stamps)
    in_order = all(earlier < later for earlier, later in pairwise(frames)) and key_frames == sorted(key_frames)
    no_restart = all(stamp >= frames[at - _MAX_REORDER] for at, stamp in enumerate(stamps) if at >= _MAX_REORDER)
    opens_on_key = bool(key_frames) and stamps[0] == frames[0] == key_frames[0]
    return PacketIndex(frames, key_frames) if in_order and no_restart and opens_on_key else None
