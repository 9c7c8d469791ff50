import json

from lesioncap.benchmarks import serving


def test_every_part_is_measured(capsys, monkeypatch):
    monkeypatch.setattr(serving, "QUEUE", serving.CLIENTS)
    serving.main(["--threads", "1", "--runs", "4", "--rounds", "1", "--memory-frames", "10"])
    found = json.loads(capsys.readouterr().out)
    assert found["latency"]["served_ms"] > 0 and found["throughput"]["own_results"] == 1
    assert sum(found["overload"]["statuses"].values()) == 64 and len(found["memory"]["megabytes"]) == 11


def test_its_frames_all_differ():
    frames = serving.Frames("lux", 2)
    assert len({*frames(70), *frames(2, 2048)}) == 72
