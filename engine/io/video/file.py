"""Video files: frames in the order shown, with their true times."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

import av
from av.container import InputContainer

from ...errors import InputError
from ...sampling import EVERY_FRAME, Cursor, check_count
from ..records import MAX_PIXELS, ColourMatrix, Contents, Decoded, check_size, checked_aspect
from .index import PacketIndex, read_index
from .picture import VideoPixels

_INDEXED = {"mov", "matroska", "avi"}  # these state their length
_SEEKABLE = {"mov", "matroska"}
_BARE = {"h264", "hevc", "mpegvideo"}  # no container and so no times, as DICOM may hold them
FORMATS = {*_INDEXED, *_BARE, "mpegts", "mpeg", "asf", "mxf", "flv"}
# FFmpeg gets an open file and no protocol, so a playlist can lead it neither to a URL nor to another file.
_FILE_OPTIONS = {"format_whitelist": ",".join(sorted(FORMATS)), "protocol_whitelist": "none"}
LIMIT = {"max_pixels": str(MAX_PIXELS)}
_COUNTED = 1000  # frames: a video said to have fewer is quick to count, or states no true length
_SEEK_S = 5.0  # a nearer frame is reached sooner by decoding
_SEEK_FRAMES = 4  # fewer are not worth emptying the decoder for
_SLACK_S = 0.25  # by which a whole file's frames may end before its stated length
_SEGMENT = b"\x18\x53\x80\x67"  # Matroska's outermost element


def video_contents(file: BinaryIO) -> Contents:
    """Returns a video's frame count and duration, without decoding a frame."""
    with _opened(file) as video:
        frames = video.stated_frames
        if frames < _COUNTED:
            frames = sum(packet.size > 0 for packet in video.container.demux(video.stream))
        return Contents("video", max(frames, 1), video.duration_s or None)


def video_frames(
    file: BinaryIO, cursor: Cursor, matrix: ColourMatrix | None = None, times: Sequence[float] = ()
) -> Iterator[Decoded]:
    """Decodes the frames that `cursor` selects. `times` are used for an elementary stream, which has none."""
    index = _index_for(file, cursor)
    with _opened(file) as video:
        frames: Iterable[tuple[int, float | None, av.VideoFrame | None]]
        if index:
            frames = video.indexed(index, cursor)
        elif cursor.only and video.format in _SEEKABLE:
            frames = video.seek(cursor.only)
        else:
            frames = cursor.pick(video.timed(times if video.format in _BARE else ()))
        yield from video.as_rgb(frames, matrix)


def _index_for(file: BinaryIO, cursor: Cursor) -> PacketIndex | None:
    """Returns the packets' index, where the cursor passes over frames and the file is whole and regular."""
    if cursor.only or (cursor.every == EVERY_FRAME and not cursor.start):
        return None
    try:
        with _opened(file) as video:
            return video.read_index()
    except InputError:  # decoding gives the frames that come before the damage
        return None
    finally:
        file.seek(0)


@contextmanager
def _opened(file: BinaryIO) -> Iterator["Video"]:
    lacks_its_end = _is_cut_matroska(file)
    try:
        with av.open(file, "r", options=LIMIT, container_options=_FILE_OPTIONS) as container:
            yield Video(container, lacks_its_end)
    except av.FFmpegError:
        raise InputError("it is truncated or damaged, or not a video in a known format") from None


def _is_cut_matroska(file: BinaryIO) -> bool:
    """Returns whether a file is shorter than the Matroska segment that it opens."""
    head, size = file.read(256), file.seek(0, io.SEEK_END)
    file.seek(0)
    stated = head.partition(_SEGMENT)[2][:8]
    width = 9 - int.from_bytes(stated[:1]).bit_length()  # EBML gives it by the leading zeros
    unknown = 2 ** (7 * width) - 1
    return size < int.from_bytes(stated[:width]) & unknown < unknown


class Video:
    """The first video stream of an open container."""

    def __init__(self, container: InputContainer, lacks_its_end: bool) -> None:
        streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams or streams[0].codec_context is None:
            raise InputError("it holds no video that can be decoded")
        self.container, self.stream = container, streams[0]
        self.format = container.format.name.split(",")[0]
        codec = self.stream.codec_context
        if not codec.width:  # FFmpeg forgets a size that it refused
            raise InputError(f"its frames are damaged, or have more than {MAX_PIXELS:,} pixels")
        check_size(codec.width, codec.height)
        codec.options = dict(LIMIT)
        self._tick = float(self.stream.time_base or 0)
        self._step = 1 / float(self.stream.average_rate or self.stream.guessed_rate or 25)
        self._lacks_its_end, self._demuxed_s = lacks_its_end, 0.0
        self.duration_s = self._stated_length() or (container.duration or 0) / av.time_base
        self.stated_frames = self.stream.frames or round(self.duration_s / self._step)
        check_count(self.stream.frames)

    def as_rgb(
        self, frames: Iterable[tuple[int, float | None, av.VideoFrame | None]], matrix: ColourMatrix | None
    ) -> Iterator[Decoded]:
        """Takes the index, time and frame of each that is wanted."""
        converter = VideoPixels(checked_aspect(float(self.stream.sample_aspect_ratio or 1)), matrix)
        for index, time_s, frame in frames:
            pixels, aspect = (None, 1.0) if frame is None or frame.is_corrupt else converter.rgb(frame)
            yield Decoded(index, pixels, time_s, pixel_aspect=aspect)

    def _stated_length(self) -> float:
        """Returns the video stream's duration in seconds. The container's may be longer, with its sound."""
        if self.format == "avi":  # FFmpeg shortens a cut AVI's duration to fit the file
            return self.stream.frames * self._tick
        if self.format != "matroska":
            return (self.stream.duration or 0) * self._tick
        # Either of Matroska's two durations may be stale, so one is believed only if something else bears it out.
        whole = (self.container.duration or 0) / av.time_base
        with suppress(KeyError, ValueError, OverflowError):
            parts = reversed(self.stream.metadata["DURATION"].split(":"))
            return min(whole, sum(float(part) * 60**power for power, part in enumerate(parts)))
        return whole if self._lacks_its_end else 0

    def _decoded(self) -> Iterator[av.VideoFrame | None]:
        """Yields the frames in display order, and None for one that could not be decoded."""
        begun = False
        for packet in self.container.demux(*([] if self.format == "matroska" else [self.stream])):
            if packet.pts is not None:
                self._demuxed_s = max(self._demuxed_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not self.stream:
                continue
            try:
                frames = self.stream.decode(packet)
            except av.InvalidDataError:
                if begun:  # a recording may open between key frames
                    yield None
                continue
            begun = begun or bool(frames)
            yield from frames

    def _stamp(self, frame: av.VideoFrame | None) -> float | None:
        # AVI stores only the order of decoding, and FFmpeg's guesses from it are out of order with B-frames.
        ticks = None if frame is None else frame.dts if self.format == "avi" else frame.best_effort_timestamp
        return None if ticks is None else ticks * self._tick

    def timed(self, times: Sequence[float]) -> Iterator[tuple[float, av.VideoFrame | None]]:
        """Yields each frame with its seconds from the first. Where a recorder's clock restarts, time runs on."""
        origin, last, end = None, -self._step, None
        for index, frame in enumerate(self._decoded()):
            stamp = times[index] if index < len(times) else self._stamp(frame)
            if stamp is not None and (origin is None or stamp - origin < last - 1):
                origin = stamp - last - self._step
            last = last + self._step if stamp is None or origin is None else stamp - origin
            end = last + (origin or 0) + max(2 * self._step, (frame.duration or 0) * self._tick if frame else 0)
            yield round(last, 6) + 0.0, frame
        if end is None:
            raise InputError("it holds no frame that can be decoded")
        if self.format == "matroska":  # its sound may outlast its pictures
            end = max(end, self._demuxed_s)
        if self.format in _INDEXED and end + _SLACK_S < (stated := self._stated_length()):
            raise InputError(f"it is cut short, at {last:.1f} of {stated:.1f} seconds")

    def read_index(self) -> PacketIndex | None:
        """Returns None for a file that has no plain index, or that seems cut short."""
        if (
            self.format not in _SEEKABLE
            or self._lacks_its_end
            or not (index := read_index(self.container, self.stream))
        ):
            return None
        whole = index.frames[-1] * self._tick + 2 * self._step + _SLACK_S >= self._stated_length()
        return index if whole and len(index.frames) >= self.stream.frames else None

    def indexed(self, index: PacketIndex, cursor: Cursor) -> Iterator[tuple[int, float | None, av.VideoFrame | None]]:
        """Yields what `cursor.pick` would of `timed`, but decodes only from the key frame before each."""
        origin = index.frames[0]
        timed = ((round((ticks - origin) * self._tick, 6) + 0.0, ticks) for ticks in index.frames)
        frames, frame, may_seek = self._decoded(), None, True

        def first_from(ticks: int) -> av.VideoFrame | None:
            return next((later for later in frames if later is not None and (later.pts or 0) >= ticks), None)

        for number, time_s, ticks in cursor.pick(timed):
            reached, key_frame = origin if frame is None else frame.pts or 0, index.key_frame_for(ticks)
            if may_seek and key_frame - reached > _SEEK_FRAMES * self._step / self._tick:
                self.container.seek(key_frame, stream=self.stream)
                frames = self._decoded()
                frame = first_from(ticks)
                if frame is None or frame.pts != ticks:  # such as a key frame that only begins a gradual refresh
                    self.container.seek(origin, stream=self.stream)
                    frames, frame, may_seek = self._decoded(), None, False
            if frame is None or (frame.pts or 0) < ticks:
                frame = first_from(ticks)
            yield number, time_s, frame if frame is not None and frame.pts == ticks else None

    def seek(self, times: Mapping[int, float | None]) -> Iterator[tuple[int, float | None, av.VideoFrame | None]]:
        """Takes the wanted frames' times by index, and yields the index, time and frame of each."""
        frames = self._decoded()
        frame = next(frames, None)
        origin = self._stamp(frame) or 0.0
        for index in sorted(times):
            target = origin + (times[index] or 0) - 1e-5
            if target - (self._stamp(frame) or 0) > _SEEK_S:
                # A second early, since a key frame is indexed by when it is decoded, not shown.
                self.container.seek(int((target - 1) / self._tick), stream=self.stream)
                frames = self._decoded()
            if (self._stamp(frame) or 0) < target:
                frame = next((later for later in frames if (self._stamp(later) or 0) >= target), None)
            yield index, times[index], frame
