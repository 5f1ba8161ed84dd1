//! What a proxy counts.

use std::time::Duration;

use http::StatusCode;
use prometheus::{Histogram, IntCounter};

use crate::transport::metrics::{SECONDS, counter, declare, gauge, histogram};

declare! {
    REQUESTS: IntCounterVec = counter(
        "ringway_proxy_requests_total", "Data requests. Those for no one pnode, such as listings, have an empty pnode.",
        &["pnode", "status"]
    );
    DURATION: HistogramVec = histogram(
        "ringway_proxy_request_duration_seconds", "Time until the answer's head, waiting included.", &["pnode"], SECONDS
    );
    HELD: GaugeVec = gauge("ringway_proxy_held_requests", "Requests that are waiting to be sent again.", &["kind"]);
    RING_VERSION: GaugeVec = gauge("ringway_proxy_ring_version", "The version that requests are routed by.", &["ring"]);
    POLL_AGE: GaugeVec = gauge(
        "ringway_proxy_last_poll_age_seconds", "Time since control last answered, or since the start.", &["ring"]
    );
}

pub struct Meters {
    by_class: [IntCounter; 4],
    duration: Histogram,
}

impl Meters {
    pub fn new(pnode: &str) -> Self {
        Self {
            by_class: ["2xx", "3xx", "4xx", "5xx"].map(|class| REQUESTS.with_label_values(&[pnode, class])),
            duration: DURATION.with_label_values(&[pnode]),
        }
    }

    pub fn record(&self, status: StatusCode, took: Duration) {
        self.by_class[usize::from(status.as_u16() / 100).clamp(2, 5) - 2].inc();
        self.duration.observe(took.as_secs_f64());
    }
}
