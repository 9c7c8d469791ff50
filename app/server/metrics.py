"""Prometheus metrics. No label holds anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("lesioncap_requests", "Requests that have ended.", ["route", "code"], registry=own)
        self.frames = Counter("lesioncap_frames", "Frames that were judged or refused.", ["status"], registry=own)
        self.held = Gauge("lesioncap_requests_held", "Uploads that are arriving, waiting or running.", registry=own)
        self.seconds = Histogram("lesioncap_request_seconds", "Of answered uploads.", buckets=_BUCKETS, registry=own)
