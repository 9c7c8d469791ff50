import asyncio
import re
import shutil
import subprocess
import sys
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from clinical import write_dicom, write_video
from hosting import braked, encoded, eventually
from lesioncap.engine import Cancelled, Captioner, DeviceError, InputError, Result, TimedOut, Token
from lesioncap.engine.backends import onnxruntime as ort

ROOT = Path(__file__).parents[2]


def load():
    return Captioner.load(device="cpu", threads=1)


@pytest.fixture(scope="module")
def sdk():
    with load() as captioner:
        yield captioner


@pytest.fixture(scope="module")
def alone(sdk, frames):
    return [sdk.caption(frame) for frame in frames[:4]]


def waiting(captioner):
    return len(captioner.pipeline.scheduler._waiting) + len(captioner.pipeline.scheduler._bulk)


def python(script, folder, **options):
    return subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, **options)


def test_threads_share_steps_and_each_gets_its_own_result(sdk, frames, alone):
    calls = [
        lambda at: sdk.caption(frames[at]),
        lambda at: list(sdk.stream(frames[at]))[-1],
        lambda at: next(sdk.caption_many([frames[at]])),
    ]
    with braked(sdk) as brake, ThreadPoolExecutor(22) as pool:
        pool.submit(sdk.caption, frames[0], beams=3)
        brake.reached.wait()
        futures = [pool.submit(calls[at % 3], at % 4) for at in range(20)]
        eventually(lambda: waiting(sdk) == 20)
        verified = pool.submit(sdk.verify)
        brake.released.set()
        assert [future.result() for future in futures] == alone * 5 and verified.result() > 0
    assert max(brake.shared) > 1


def test_a_stream_gives_text_before_the_caption_is_finished(sdk, frames, alone):
    with braked(sdk) as brake:
        brake.released.set()
        items = sdk.stream(frames[0], drafts=False)
        first, steps = next(items), len(brake.shared)
        *rest, result = items
    assert isinstance(first, Token) and steps < len(brake.shared) and result == alone[0]
    assert "".join(token.text for token in [first, *rest]).strip() == sdk.pipeline.tokenizer.decode(result.token_ids)
    with pytest.raises(InputError, match="beams"):
        sdk.stream(frames[0], beams=0)


def test_a_call_is_given_up_while_queued_and_while_decoding(sdk, frames, alone):
    decoding, queued = threading.Event(), threading.Event()
    with braked(sdk) as brake, ThreadPoolExecutor(4) as pool:
        driver = pool.submit(sdk.caption, frames[0], cancel=decoding, min_tokens=90)
        brake.reached.wait()
        cancelled, bystander = pool.submit(sdk.caption, frames[1], cancel=queued), pool.submit(sdk.caption, frames[2])
        eventually(lambda: waiting(sdk) == 2)
        queued.set()
        assert type(cancelled.exception()) is Cancelled
        for call in (lambda: sdk.caption(frames[3], timeout=0.1), lambda: list(sdk.caption_many(frames, timeout=0.1))):
            with pytest.raises(TimedOut):
                call()
        decoding.set()
        brake.released.set()
        assert type(driver.exception()) is Cancelled and bystander.result() == alone[2]
    assert max(brake.shared) == 1


def test_a_deadline_ends_a_stream_and_calls_given_up_at_once_queue_nothing(sdk, frames):
    items = sdk.stream(frames[0], timeout=1e-9)
    with pytest.raises(TimeoutError):
        list(items)
    before = waiting(sdk)
    for _ in range(3):
        with pytest.raises(TimedOut):
            next(sdk.caption_many(iter(frames), timeout=1e-9))
    assert waiting(sdk) == before


def test_abandoned_iterators_give_their_rows_back(sdk, frames, alone):
    for _ in range(sdk.backend.rows + 1):
        next(sdk.stream(frames[0], min_tokens=90))
    next(sdk.caption_many(frames[:6]))
    paused = sdk.stream(frames[1], drafts=False)
    next(paused)
    assert sdk.caption(frames[2]) == alone[2] and list(paused)[-1] == alone[1]
    assert not sdk.pipeline.scheduler._started
    eventually(lambda: not any(thread.name.startswith("lesioncap-read") for thread in threading.enumerate()))


def test_asyncio_leaves_the_hosts_executor_free_and_keeps_queued_deadlines(sdk, frames, alone):
    async def streamed(frame):
        return [item async for item in sdk.stream_async(frame)][-1]

    async def host(brake):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        tasks = [asyncio.create_task((streamed, sdk.caption_async)[at % 2](frames[at % 4])) for at in range(40)]
        await asyncio.to_thread(eventually, lambda: waiting(sdk) + len(sdk.pipeline.scheduler._started) >= 24)
        with pytest.raises(TimedOut):
            await sdk.caption_async(frames[0], timeout=0.05)
        for task in tasks[:4] + tasks[-4:]:  # some with a thread, and some still waiting for one
            task.cancel()
        brake.released.set()
        assert await asyncio.gather(*tasks[4:-4]) == alone * 8
        assert all(task.cancelled() for task in tasks[:4] + tasks[-4:])
        with pytest.raises(InputError, match="not a readable"):
            await sdk.caption_async(b"text")

    with braked(sdk) as brake:
        asyncio.run(host(brake))


def test_close_under_load_cancels_every_call_and_frees_the_model_beside_another(sdk, frames, alone):
    other, results = load(), []
    backend = weakref.ref(other.backend)
    paused = [other.stream(frames[0], min_tokens=90), other.caption_many(frames), other.caption_many(iter(frames))]
    for items in paused:
        next(items)

    def forever():
        while True:
            results.append(other.caption(frames[1]))

    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(forever) for _ in range(6)]
        assert sdk.caption(frames[2]) == alone[2]
        eventually(lambda: results)
        other.close()
    assert all(type(future.exception()) is Cancelled for future in futures) and all(r == alone[1] for r in results)
    assert backend() is None  # though the iterators and the exceptions are still held
    for call in (
        *(partial(list, items) for items in paused),
        other.warm_up,
        lambda: asyncio.run(other.caption_async(b"")),
    ):
        with pytest.raises(Cancelled, match="closed"):
            call()
    other.close()
    assert isinstance(sdk.caption(frames[0]), Result)


HOST = """
import asyncio, logging, os, signal, sys, threading, warnings
import cv2, psutil
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import av, onnxruntime, pydicom  # a host may start these before us

def settings():
    filters = [f for f in warnings.filters if "pydicom" not in str(f[3])]  # the documented exception
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    root, level = logging.getLogger(), logging.root.manager.disable
    return filters, handlers, root.level, root.handlers[:], level, cv2.getNumThreads(), av.logging.get_level(), \\
        sys.getswitchinterval(), dict(os.environ), threading.stack_size(), sys.excepthook

before, size = settings(), lambda: psutil.Process().memory_info().rss
from lesioncap.engine import Captioner
for _ in range(2):  # the first also pages the libraries in
    empty = size()
    with Captioner.load(device="cpu", threads=1) as captioner:
        captioner.warm_up()
        statuses = [r.status for r in captioner.caption_many(["a.dcm", "a.mkv", "cut.mkv", "cut.dcm"])]
        asyncio.run(captioner.caption_async("a.dcm"))
        full = size()
assert statuses[:3] == ["ok"] * 3 and statuses[-2:] == ["error"] * 2, statuses
assert size() - empty < 0.25 * (full - empty), (empty, full, size())
assert settings() == before
"""


def test_a_host_sees_no_output_no_changed_setting_and_its_memory_back(tmp_path, frames):
    for whole in (write_dicom(tmp_path / "a.dcm", frames[:1]), write_video(tmp_path / "a.mkv", frames[:2])):
        whole.with_stem("cut").write_bytes(whole.read_bytes()[:3000])
    done = python(HOST, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_both_onnxruntime_packages_at_once_is_a_sentence(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.32.0.dist-info").mkdir()
    monkeypatch.setattr(ort.onnxruntime, "__file__", str(tmp_path / "onnxruntime/__init__.py"))
    with pytest.raises(DeviceError, match="both installed"):
        load()


def test_the_examples_in_the_docs_run(tmp_path, frames, alone):
    for name in ("frame.jpg", "a.jpg", "b.jpg"):
        (tmp_path / name).write_bytes(encoded(frames[0], "JPEG"))
    write_video(tmp_path / "colonoscopy.mp4", frames[:2], codec="libx264", pixels="yuv420p")
    pages = "".join((ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in ("usage", "clinical", "sdk"))
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    # An example that names a `-base` model would download it, so it is only compiled.
    runnable = [example for example in examples if compile(example, "docs", "exec") and "-base" not in example]
    done = python("\n".join(runnable), tmp_path)
    assert len(runnable) >= 6 and not done.stderr and done.stdout.count(f"MES {alone[0].grade.label}:") >= 6


def test_a_wheel_without_the_reference_weights_runs_a_bundle_and_names_what_is_missing(tmp_path, mini_bundle):
    left_out = shutil.ignore_patterns(".*", "bundles", "weights", "tests", "build", "*.egg-info", "shared")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=left_out)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", *offline, source], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
    assert (
        "lesioncap/app/server/page/page.html" in names
        and "lesioncap/kernels/csrc/intrinsics.cuh" in names
        and not any(n.endswith((".safetensors", ".onnx")) for n in names)
    )
    script = f"""
import os, sys, types
sys.modules["lesioncap"] = package = types.ModuleType("lesioncap")  # in place of the installed one
package.__path__ = [os.path.abspath("lesioncap")]
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
from lesioncap.app.cli.main import main
print([main(["verify", model, "--threads", "1"]) for model in ("lux-mini", "lux-base", {str(mini_bundle.folder)!r})])
"""
    done = python(script, tmp_path / "site")
    assert done.stdout.endswith("[1, 1, 0]\n") and done.stderr.count("This build of lesioncap does not include") == 2
