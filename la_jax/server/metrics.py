"""What /metrics tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_BUCKETS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300  # seconds


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"la_jax_{name}", meaning, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"la_jax_{name}", meaning, labels, registry=registry)

        self.ready = gauge("model_ready", "1 once the model has loaded")
        self.queued = gauge("queued_requests", "Requests that are waiting or running")
        self.scene_bytes = gauge("scene_bytes", "Memory of the scenes that are kept")
        self.scenes = counter("scenes", "Images, by whether their scene was kept", "outcome")
        self.tokens = counter("answer_tokens", "Tokens that were generated")
        self._requests = counter("requests", "499 is a client that left", "route", "status")
        self._seconds = Histogram(
            "la_jax_request_seconds",
            "Until a reply ends",
            ["route"],
            registry=registry,
            buckets=_BUCKETS,
        )

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
