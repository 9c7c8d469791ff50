"""Loaded models under traffic, on the simulated GPU."""

import asyncio
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import pytest
from gpu_models import BACKENDS, MAX_TOKENS, load
from hosting import encoded, eventually
from lesioncap.engine import Cancelled, ModelError, TimedOut
from PIL import Image
from simulated_gpu import settle
from simulated_gpu.arrays import CallersArray

pytestmark = pytest.mark.usefixtures("seconds")
SETUPS = [*((backend, "stage") for backend in BACKENDS), ("tensorrt", "fused-fp16")]


@pytest.fixture(params=SETUPS, ids="-".join)
def opener(request, device, tiny_bundle):
    return lambda: load(tiny_bundle("lux"), *request.param)


@pytest.fixture
def captioner(opener):
    with opener() as loaded:
        yield loaded


@pytest.fixture
def staged(device, tiny_bundle):
    """A captioner whose decode steps `on_stage` sees."""
    with load(tiny_bundle("lux"), "tensorrt") as loaded:
        yield loaded


def tokens(results):
    return [result.token_ids for result in results]


def test_nothing_is_bound_allocated_or_captured_after_loading(device, captioner, frames):
    before = device.counts.copy()
    for count in (1, 2, 3, 5, 12):  # with other lengths, so that frames join on any row
        with ThreadPoolExecutor(count) as pool:
            results = pool.map(lambda n: captioner.caption(frames[n], max_tokens=3 + 7 * n % 20), range(count))
            assert {result.status for result in results} == {"ok"}
        assert len(list(captioner.caption_many(frames[:count], max_tokens=5))) == count
    done = device.counts - before
    allowed = set()
    if captioner.backend.name == "onnxruntime":  # which captures only the decoder's own stages
        allowed = {"uncaptured encoder", "uncaptured memory", "kernel launches"}
    assert done.keys() - allowed == {"graph launches", "waits"}


def test_a_list_that_is_read_in_parallel_keeps_its_order(staged, frames):
    undecoded = Image.open(io.BytesIO(encoded(frames[0])))
    sources = [undecoded, undecoded, b"no image", *(encoded(frame) for frame in frames[1:7])]
    results = list(staged.caption_many(sources, max_tokens=3))
    assert results.pop(2).status == "error"
    del sources[2]
    for result, source in zip(results, sources, strict=True):
        np.testing.assert_allclose(result.heat, staged.caption(source, max_tokens=3).heat, atol=0.01)


def test_a_frame_needs_few_waits(device, captioner, frames):
    def waits(**options):
        before = device.counts["waits"]
        assert len(captioner.caption(frames[0], **options).token_ids) == MAX_TOKENS
        return device.counts["waits"] - before

    assert waits(min_tokens=MAX_TOKENS) <= 4  # the grade and regions, the forced prefix, its check, and the tokens
    assert waits() <= 3 + MAX_TOKENS // 4


@pytest.mark.parametrize("backend", ["onnxruntime", "pytorch"])
def test_changing_beams_makes_nothing_twice(device, tiny_bundle, frames, backend):
    def on_a_new_thread(beams):
        with ThreadPoolExecutor(1) as pool:
            return tokens(pool.submit(lambda: list(captioner.caption_many(frames[:3], beams=beams))).result())

    with load(tiny_bundle("lux"), backend) as captioner:
        first, before = [on_a_new_thread(beams) for beams in (2, 3, 1)], device.counts.copy()
        assert [on_a_new_thread(beams) for beams in (2, 3, 1)] == first
    assert not (device.counts - before).keys() & {"allocations", "bindings", "captures"}


def test_other_threads_cannot_break_a_capture(device, opener, captioner, frames, monkeypatch):
    """While a second model loads, the first is given frames on the device, and a beam count that it has not met."""

    def intrude():
        if not calls:
            calls.extend(pool.submit(captioner.caption, array, max_tokens=4) for array in arrays)
            calls.append(pool.submit(captioner.caption, frames[0], beams=2, max_tokens=4))
            wait(calls, timeout=0.3)  # they would finish now, if they did not have to wait for the capture

    calls, arrays = [], [CallersArray(device, values) for values in (frames[0], frames[0] / np.float32(255))]
    monkeypatch.setattr(device, "on_capture", intrude)
    with ThreadPoolExecutor(3) as pool, opener() as second:
        assert [call.result().status for call in calls] == ["ok"] * 3
        assert second.caption(frames[1]) == captioner.caption(frames[1])


def test_closing_frees_everything(device, opener, frames):
    opener().close()  # for TensorRT, this builds the engines
    settle()
    before = device.live()
    with opener() as captioner:
        assert len(list(captioner.caption_many(frames[:3], beams=2))) == 3
        assert {"device", "pinned", "Stream"} <= (device.live() - before).keys()
    assert (device.live() - before).keys() <= {"Stream"}  # a stream goes after the memory that was freed on it
    settle()
    assert device.live() == before


def test_two_models_work_at_once_and_one_outlives_the_other(device, opener, captioner, frames):
    wanted = tokens(captioner.caption_many(frames[:4]))
    with opener() as other, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda c: tokens(c.caption_many(frames[:4])), (captioner, other))) == [wanted] * 2
    settle()
    assert tokens(captioner.caption_many(frames[:4])) == wanted


def test_the_server_answers_concurrent_requests(captioner, frames):
    import httpx
    from lesioncap.app.server import Access, Limits, application

    async def post_all():
        app = application(captioner, Limits(requests=4, bytes=4_000_000, frames=5, seconds=120), Access("", []))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            return await asyncio.gather(*(client.post("/v1/caption", content=file) for file in files))

    files = [encoded(frame, "BMP") for frame in frames[:4]]
    records = [response.json() for response in asyncio.run(post_all())]
    assert [record["token_ids"] for record in records] == tokens(map(captioner.caption, files))
    assert {record["model"]["device"] for record in records} == {"cuda"}


def test_asyncio_gives_what_a_plain_call_does(captioner, frames):
    async def caption_and_stream():
        results = await asyncio.gather(*map(captioner.caption_async, frames[:4]))
        return results, [item async for item in captioner.stream_async(frames[0])]

    results, (*pieces, last) = asyncio.run(caption_and_stream())
    assert tokens([*results, last]) == tokens(map(captioner.caption, [*frames[:4], frames[0]])) and pieces


def test_a_caption_that_is_given_up_disturbs_no_other(device, staged, frames, monkeypatch):
    wanted, cancel, steps = tokens(staged.caption_many(frames[:3])), threading.Event(), []

    def cancel_at_a_step(stage, arrays):
        if stage == "step":
            steps.append(cancel.set())

    monkeypatch.setattr(device, "on_stage", cancel_at_a_step)
    with pytest.raises(Cancelled):
        staged.caption(frames[3], cancel=cancel)
    assert 0 < len(steps) < MAX_TOKENS
    monkeypatch.setattr(device, "on_stage", lambda stage, arrays: time.sleep(0.05))
    with pytest.raises(TimedOut):
        staged.caption(frames[4], timeout=0.2)
    monkeypatch.setattr(device, "on_stage", lambda stage, arrays: None)
    stream = staged.stream(frames[5])
    next(stream)
    stream.close()
    assert tokens(staged.caption_many(frames[:3])) == wanted


def test_cancelling_an_asyncio_task_stops_its_steps(device, staged, frames, monkeypatch):
    reached, released, steps = threading.Event(), threading.Event(), []

    def hold(stage, arrays):
        if stage == "step":
            steps.append(reached.set())
            assert released.wait(60)

    async def cancel_midway():
        task = asyncio.create_task(staged.caption_async(frames[0]))
        await asyncio.to_thread(reached.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        released.set()

    wanted = staged.caption(frames[1], max_tokens=2)
    monkeypatch.setattr(device, "on_stage", hold)
    asyncio.run(cancel_midway())
    assert staged.caption(frames[1], max_tokens=2).token_ids == wanted.token_ids
    assert len(steps) < MAX_TOKENS


def test_closing_under_traffic_cancels_the_calls(device, staged, frames, monkeypatch):
    def is_closed():
        with suppress(Cancelled):
            return not staged.pipeline
        return True

    def hold(stage, arrays):
        reached.set()
        eventually(is_closed)

    reached = threading.Event()
    monkeypatch.setattr(device, "on_stage", hold)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(staged.caption, frame) for frame in frames[:3]]
        assert reached.wait(60)
        staged.close()
    assert all(isinstance(call.exception(), Cancelled) for call in calls)


def test_a_non_finite_value_raises_and_does_not_linger(device, staged, frames, monkeypatch):
    def overflow(stage, arrays):
        if stage == "step":
            arrays["cache_v0"][...] = np.nan

    wanted = staged.caption(frames[0])
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="not finite"):
        patch.setattr(device, "on_stage", overflow)
        staged.caption(frames[0])
    assert staged.caption(frames[0]) == wanted


def test_a_named_stream_is_the_only_one_waited_for(device, captioner, frames):
    before = device.counts.copy()
    result = captioner.caption(CallersArray(device, frames[0], names_stream=True))
    assert (result.status, result.field) == ("ok", captioner.caption(frames[0]).field)
    assert not (device.counts - before).keys() & {"context waits", "downloads"}


def test_a_frame_in_another_context_is_downloaded(device, staged, frames):
    before = device.counts["downloads"]
    assert staged.caption(CallersArray(device, frames[0], context=0xF0)) == staged.caption(frames[0])
    assert device.counts["downloads"] == before + 1
