//! The page for Prometheus.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::http::StatusCode;

use crate::fleet::Fleet;

#[derive(Default)]
pub(crate) struct Metrics {
    /// By the first digit of the status.
    responses: [AtomicU64; 10],
}

impl Metrics {
    pub(crate) fn count(&self, status: StatusCode) {
        self.responses[usize::from(status.as_u16() / 100)].fetch_add(1, Relaxed);
    }

    pub(crate) fn page(&self, fleet: &Fleet) -> String {
        let entries = fleet.all();
        let running = entries.iter().filter(|entry| entry.live().is_some()).count();
        let mut lines = vec![
            "# TYPE cofferdam_sandboxes gauge".to_owned(),
            format!("cofferdam_sandboxes{{state=\"running\"}} {running}"),
            format!("cofferdam_sandboxes{{state=\"paused\"}} {}", entries.len() - running),
            format!("cofferdam_sandboxes{{state=\"warm\"}} {}", fleet.templates.warm()),
            "# TYPE cofferdam_sandboxes_limit gauge".to_owned(),
            format!("cofferdam_sandboxes_limit {}", fleet.most_running),
            "# TYPE cofferdam_sandbox_starts_total counter".to_owned(),
            format!("cofferdam_sandbox_starts_total {}", fleet.starts.load(Relaxed)),
            "# TYPE cofferdam_responses_total counter".to_owned(),
        ];
        for class in 1..=5 {
            let count = self.responses[class].load(Relaxed);
            lines.push(format!("cofferdam_responses_total{{status=\"{class}xx\"}} {count}"));
        }
        lines.join("\n") + "\n"
    }
}
