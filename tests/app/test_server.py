import base64
import json
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
from browsing import TOKEN, running
from clinical import shades, write_dicom, write_video
from hosting import braked, encoded, eventually, untimed
from lesioncap.app.cli.main import main
from lesioncap.benchmarks.interfaces.client import served
from lesioncap.engine import Captioner, ModelError
from lesioncap.engine.io import images
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

INFER = "/v2/models/lux-mini/infer"


@pytest.fixture(scope="module")
def client(engine):
    with running(engine) as client:
        yield client


@pytest.fixture(scope="module")
def files(frames):
    return [encoded(frame, "JPEG") for frame in frames[:4]]


@pytest.fixture(scope="module")
def records(engine, files):
    return [untimed(engine.caption(file).to_dict()) | {"input": 0} for file in files]


@pytest.fixture(scope="module")
def clip(frames, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "Secretname.mkv", [f[::2, ::2].copy() for f in frames[:5]])


def metric(client, name, **labels):
    samples = (s for family in text_string_to_metric_families(client.get("/metrics").text) for s in family.samples)
    return sum(s.value for s in samples if s.name == f"lesioncap_{name}" and labels.items() <= s.labels.items())


def begin(client, body, missing=0, query=""):
    """A request on a bare socket, so that the test chooses when it ends."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    head = f"POST /v1/caption{query} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[: len(body) - missing])
    return connection


def refused(response):
    assert list(response.json()) == ["error"]
    return f"{response.status_code} {response.json()['error']}"


def test_a_body_or_a_form_gives_the_record_and_nothing_is_spooled(client, engine, files, records, monkeypatch):
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", lambda _: pytest.fail("written to disk"))
    for options in ({"content": files[0]}, {"files": {"file": ("Secretname.jpg", files[0] + bytes(2_000_000))}}):
        assert untimed(client.post("/v1/caption", **options).json()) == records[0]
    beamed = client.post("/v1/caption?beams=2&max_tokens=9", content=files[0]).json()
    assert beamed["token_ids"] == engine.caption(files[0], beams=2, max_tokens=9).token_ids
    assert metric(client, "frames_total", status="ok") >= 3 <= metric(client, "request_seconds_count")


def test_a_recording_gives_a_list_as_the_command_line_does(client, clip, frames, tmp_path, capsys):
    still = write_dicom(tmp_path / "still", frames[:1])
    assert main(["caption", str(clip), str(still), "--every", "2", "--json", "--threads", "1", "--device", "cpu"]) == 0
    *listed, one = [untimed(json.loads(s)) | {"source": None, "input": 0} for s in capsys.readouterr().out.splitlines()]
    assert [*map(untimed, client.post("/v1/caption?every=2", content=clip.read_bytes()).json())] == listed
    assert len(listed) == 3 and untimed(client.post("/v1/caption", content=still.read_bytes()).json()) == one


def test_streams_give_tokens_then_records_and_end_with_any_error(client, files, records, clip):
    def events(content):
        return [json.loads(line) for line in client.post("/v1/caption?stream=true", content=content).iter_lines()]

    *tokens, last = events(files[0])
    assert untimed(last["record"]) == records[0] and "".join(e["token"]["text"] for e in tokens).strip()[:3] == "MES"
    whole = clip.read_bytes()
    assert [event["record"]["frame"] for event in events(whole)] == [0, 1, 2, 3, 4]
    assert "cut short" in events(whole[: len(whole) // 4])[-1]["error"]


@pytest.mark.parametrize("family", ["tiny_dual", "tiny_plaque"])
def test_findings_a_mask_and_a_scale_reach_the_other_families(family, request, files, ivus_data):
    parts, findings, options = {"file": files[0]}, "bleeding=yes, mes=2", {"findings": {"bleeding": "yes", "mes": "2"}}
    if family == "tiny_plaque":
        parts = {"file": (ivus_data / "00000.png").read_bytes(), "mask": (ivus_data / "00000-mask.png").read_bytes()}
        findings, options = "", {"mask": parts["mask"]}
    form = {"files": parts, "data": {"findings": findings}}
    inputs = [tensor(name, [base64.b64encode(file).decode()]) for name, file in parts.items()]
    with Captioner.load(request.getfixturevalue(family).folder, "cpu", 1) as engine, running(engine) as client:
        expected = untimed(engine.caption(parts["file"], mm_per_pixel=0.02, **options).to_dict()) | {"input": 0}
        assert expected["findings"] or (expected["vessel"]["lumen_area_mm2"] and expected["regions"])
        assert untimed(client.post("/v1/caption?mm_per_pixel=0.02", **form).json()) == expected
        *tokens, last = client.post("/v1/caption?mm_per_pixel=0.02&stream=true", **form).iter_lines()
        assert tokens and untimed(json.loads(last)["record"]) == expected
        report = client.post("/v1/report?mm_per_pixel=0.02", **form).json()
        assert report["series"][0]["cards"][0]["record"]["caption"] == expected["caption"]
        inference = {"inputs": inputs, "parameters": {"findings": findings, "mm_per_pixel": 0.02}}
        outputs = client.post(f"/v2/models/{engine.bundle.manifest.name}/infer", json=inference).json()["outputs"]
        assert untimed(json.loads(outputs[-1]["data"][0])) == expected


def test_bad_uploads_get_a_status_and_a_sentence(client, files, clip, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(files[0])
    pages = [Image.fromarray(shade) for shade in shades(6)]
    form = {"content-type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + files[0]
    bodies = [
        (b"", "415 The upload is empty."),
        (str(path).encode(), "415 The upload is not a JPEG"),
        (files[0][:2000], "422 The image cannot be read: it is truncated"),
        (files[0][:20], "422 The image"),
        (write_dicom(tmp_path / "d", shades(1)).read_bytes()[:-100], "422 The image cannot be used"),
        (clip.read_bytes()[: clip.stat().st_size // 4], "422 The image cannot be used: it is cut short"),
        (bytes(4_000_001), "413 An upload holds up to 4,000,000 bytes"),
        (iter([bytes(1_000_000)] * 5), "413 An upload holds up to"),
        (encoded(np.zeros((5000, 5000), bool)), "413 A frame has up to 16,777,216 pixels"),
        (encoded(shades(1)[0], "TIFF", save_all=True, append_images=pages), "413 An upload has up to 5 frames"),
        (write_video(tmp_path / "v.mkv", shades(6)).read_bytes(), "413 An upload has up to 5 frames"),
    ]
    cases = [({"content": body}, sentence) for body, sentence in bodies] + [
        ({"content": part, "headers": form}, "400 The form is truncated."),
        ({"content": b"junk", "headers": form}, "400 The form cannot be read"),
        ({"content": files[0], "headers": {"content-encoding": "gzip"}}, "415 Send the upload as it is"),
        ({"files": {"image": files[0]}}, "422 A form holds one file named `file`"),
        ({"files": {"file": files[0]}, "data": {"mask": str(path)}}, "422 A form holds one file"),
        ({"files": {"file": files[0], "mask": files[0]}}, "422 lux-mini takes no mask"),
        ({"files": {"file": clip.read_bytes(), "mask": files[0]}}, "422 A mask goes with one frame"),
        ({"content": files[0], "params": {"beams": 99, "stream": True}}, "422 beams must be from 1 to 16"),
        ({"content": files[0], "params": {"path": str(path)}}, "422 `path` cannot be used: there is no such option."),
        ({"content": files[0], "params": {"every": "x"}}, "422 `x` is neither frames"),
        ({"content": files[0], "params": {"findings": "a=1,a=2"}}, "422 Give each finding once."),
    ]
    for options, sentence in cases:
        assert refused(client.post("/v1/caption", **options)).startswith(sentence)
    eventually(lambda: metric(client, "requests_held") == 0)


def test_a_full_queue_refuses_the_excess_and_batches_the_rest(client, engine, files, records):
    with braked(engine) as brake, ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(client.post, "/v1/caption", content=file) for file in files]
        scheduler = engine.pipeline.scheduler
        eventually(
            lambda: brake.reached.is_set() and sum(t.live for t in [*scheduler._waiting]) + len(scheduler._started) == 4
        )
        for response in (client.post("/v1/caption", content=files[0]) for _ in range(12)):
            assert refused(response).startswith("503") and response.headers["retry-after"]
        assert client.get("/v2/health/ready").is_success
        brake.released.set()
        assert [untimed(future.result().json()) for future in futures] == records
    assert max(brake.shared) == 4


def test_a_client_that_hangs_up_frees_its_slot_and_its_frame(client, engine, files, clip, records):
    before = metric(client, "frames_total")
    with braked(engine) as brake:
        connections = [begin(client, files[0]), begin(client, files[0], missing=10)]
        connections += [begin(client, clip.read_bytes()), begin(client, files[0], query="?stream=true")]
        eventually(lambda: brake.reached.is_set() and metric(client, "requests_held") == 4)
        for connection in connections:
            connection.close()
        eventually(lambda: metric(client, "requests_held") == 0)
    assert untimed(client.post("/v1/caption", content=files[1]).json()) == records[1]
    assert metric(client, "requests_total", code="499") == 4 and metric(client, "frames_total") == before + 1


def test_a_stall_a_deadline_and_a_failure_end_a_request(engine, files, monkeypatch, capfd):
    with running(engine, stall_seconds=0.05) as client:
        with begin(client, files[0], missing=10) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        for error, sentence in ((KeyError("Secretname"), "500 The server failed."), (ModelError("No."), "500 No.")):
            with monkeypatch.context() as patch:
                patch.setattr(engine, "caption", lambda *_, error=error, **__: (_ for _ in ()).throw(error))
                assert refused(client.post("/v1/caption", content=files[0])) == sentence
    with braked(engine), running(engine, seconds=0.05) as client:
        assert refused(client.post("/v1/caption", content=files[0])).startswith("504")
    assert "Secretname" not in capfd.readouterr().err


def test_a_bug_is_a_500_that_logs_where_it_happened_and_no_patient_data(engine, files, monkeypatch, capfd):
    def broken(*_):
        raise RuntimeError("Secretname")

    for target, name, replacement, kind, place in (
        (engine.pipeline, "prepare", broken, "RuntimeError", r"test_server\.py, line \d+, in broken"),
        (images, "check_size", None, "TypeError", r"images\.py, line \d+, in _upright"),
    ):
        with monkeypatch.context() as patch, running(engine) as client:
            patch.setattr(target, name, replacement)
            assert refused(client.post("/v1/caption", content=files[0])) == "500 The server failed."
        log = capfd.readouterr().err
        assert log.startswith(f"A request failed with {kind}.") and re.search(f"{place}$", log)
        assert "Secretname" not in log


def test_other_origins_and_rebound_names_are_refused(client):
    own = str(client.base_url).rstrip("/")
    for headers in ({"origin": own}, {"host": "localhost:1"}, {"host": "[::1]:80"}, {"host": "Scope.example"}):
        assert client.get("/v2", headers=headers).is_success
    for headers in (
        *({"origin": origin} for origin in ("http://other.example", "null", "http://127.0.0.1:1")),
        *({"host": host, "origin": f"http://{host}"} for host in ("other.example", "127.0.0.1.other.example")),
        {"sec-fetch-site": "cross-site"},
    ):
        assert {client.request(*to, headers=headers).status_code for to in (("GET", "/"), ("POST", INFER))} == {403}
    assert client.get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}).is_success


def test_a_token_guards_all_but_the_page_and_health_and_is_needed_off_loopback(engine, monkeypatch, capsys):
    with running(engine, TOKEN) as client:
        for path, without in (("/", 200), ("/v2/health/live", 200), ("/metrics", 401), ("/openapi.json", 401)):
            statuses = [client.get(path, headers={"authorization": f"Bearer {t}"}).status_code for t in ("x", TOKEN)]
            assert statuses == [without, 200]
        assert client.post("/v1/caption").status_code == 401
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    monkeypatch.setattr("logging.disable", lambda _: None)
    for token, sentence in (("", "Other machines can reach 0.0.0.0"), ("short", "at least 16")):
        monkeypatch.setenv("LESIONCAP_TOKEN", token)
        assert main(["serve", "--host", "0.0.0.0"]) == 1 and sentence in capsys.readouterr().err


def test_shutdown_drains_and_the_log_holds_one_line(files, records):
    with (
        served("--threads", 1, "--device", "cpu") as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        assert client.post("/v1/caption?Secretname", files={"file": ("Secretname", b"x")}).status_code == 422
        connections = [begin(client, file, missing=1) for file in files]
        eventually(lambda: metric(client, "requests_held") == 4)
        server.process.send_signal(signal.SIGTERM)

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port))

        eventually(closed)
        for connection, file, record in zip(connections, files, records, strict=True):
            with connection, connection.makefile("rb") as answer:
                connection.sendall(file[-1:])
                assert untimed(json.loads(answer.read().partition(b"\r\n\r\n")[2])) == record
        assert server.process.wait(60) == 0 and not server.process.stdout.read()


def tensor(name, data, datatype="BYTES", shape=(1,)):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def test_tritonclient_gets_a_caption_from_the_documented_example(client, engine, files, frames, records, tmp_path):
    (tmp_path / "frame.jpg").write_bytes(files[0])
    np.save(tmp_path / "pixels.npy", frames[1])
    page = (Path(__file__).parents[2] / "docs/server.md").read_text(encoding="utf-8")
    example = page.partition("```python\n")[2].partition("```")[0].replace("8000", str(client.base_url.port))
    more = """
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("lux-mini", "1")
assert not client.is_model_ready("other") and client.get_server_metadata()["name"] == "lesioncap"
assert client.get_model_metadata("lux-mini")["inputs"][1]["name"] == "pixels"
assert client.get_model_config("lux-mini")["input"][0]["data_type"] == "TYPE_STRING"
assert client.get_model_repository_index()[0]["state"] == "READY"
assert client.infer("lux-mini", [file], timeout=60_000_000, priority=1).as_numpy("status")[0] == b"ok"
try:
    client.infer("lux-mini", [file], timeout=1)
except triton.InferenceServerException as error:
    assert error.status() == "504"
for report in (client.get_inference_statistics(), client.get_inference_statistics("lux-mini")):
    totals = report["model_stats"][0]["inference_stats"]
    assert (totals["success"]["count"], totals["fail"]["count"]) == (2, 1)
pixels = np.load("pixels.npy")
for binary in (True, False):
    given = triton.InferInput("pixels", list(pixels.shape), "UINT8").set_data_from_numpy(pixels, binary)
    answer = client.infer("lux-mini", [given], "1", [triton.InferRequestedOutput("record", binary)], request_id="7")
    assert answer.get_response()["id"] == "7" and answer.as_numpy("caption") is None
    print(__import__("json").loads(answer.as_numpy("record")[0])["caption"])
"""
    done = subprocess.run([sys.executable, "-c", example + more], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [records[0]["caption"], *[engine.caption(frames[1]).caption] * 2], done.stderr


def test_inference_in_json_and_its_refusals(client, clip):
    good = tensor("file", [base64.b64encode(clip.read_bytes()).decode()])
    outputs = client.post(INFER, json={"inputs": [good], "parameters": {"every": "4"}}).json()["outputs"]
    assert [output["shape"] for output in outputs] == [[2]] * 4 and outputs[1]["data"] == ["ok", "ok"]
    for inputs, sentence in (
        ([], "422 Give either"),
        ([good, good], "422 Give either"),
        ([tensor("file", ["frame.jpg"])], "400 This is not an inference request"),
        ([tensor("pixels", [1, 2], "UINT8", [1, 1, 3])], "422 The data of `pixels` is truncated"),
        ([tensor("pixels", [1, 2, 256], "UINT8", [1, 1, 3])], "400 This is not an inference request"),
        ([tensor("file", [1], "UINT8")], "422 `file` is BYTES of shape [1]."),
        ([tensor("file", []) | {"parameters": {"binary_data_size": 9}}], "422 The data of `file` is truncated"),
    ):
        assert refused(client.post(INFER, json={"inputs": inputs})).startswith(sentence)
    assert refused(client.post(INFER, json={"inputs": [good], "parameters": {"url": "x"}})).startswith("422 `url`")
    assert refused(client.post("/v2/models/other/infer")) == "404 The only model here is lux-mini."


def test_schemathesis_finds_no_server_error(client, tmp_path):
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    options = ["--checks", checks, "--max-examples", "15", "--seed", "0", "--phases", "examples,coverage,fuzzing"]
    before = metric(client, "requests_total")
    done = subprocess.run([*command, f"{client.base_url}/openapi.json", *options], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
    assert metric(client, "requests_total") > before + 100 and not metric(client, "requests_total", code="500")


def test_a_still_goes_before_the_clips_that_came_first(engine, files, clip):
    scheduler, started = engine.pipeline.scheduler, []
    with running(engine, requests=64) as client, ThreadPoolExecutor(32) as pool, pytest.MonkeyPatch.context() as patch:
        coroutine = engine.pipeline.coroutine
        patch.setattr(engine.pipeline, "coroutine", lambda task, row: started.append(task.bulk) or coroutine(task, row))
        with braked(engine) as brake:
            clips = [pool.submit(client.post, "/v1/caption?max_tokens=8", content=clip.read_bytes()) for _ in range(30)]
            eventually(lambda: brake.reached.is_set() and metric(client, "requests_held") == 30)
            still = pool.submit(client.post, "/v1/caption", content=files[0])
            eventually(lambda: scheduler._waiting)  # though the clips outnumber the threads for stills
            before = len(started)
        assert all(future.result().is_success for future in (still, *clips))
    assert started.index(False) <= before + 1


def test_an_upload_must_keep_up_a_least_rate(engine, files):
    with running(engine, grace_seconds=0.2) as client, begin(client, files[0], missing=len(files[0])) as connection:
        while not select.select([connection], [], [], 0.02)[0]:
            connection.send(b"x")
        assert connection.recv(12) == b"HTTP/1.1 408"
