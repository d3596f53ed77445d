//! `cofferdam supervise`: holds one named sandbox, and says how that goes.

use std::path::Path;
use std::sync::Arc;

use cofferdam::config::Plan;
use cofferdam::named::{NamedSandbox, Report};
use cofferdam::storage::Store;
use cofferdam::{ForwardedPort, Result, Sandbox, WorkProgress};
use tokio::sync::Notify;

use crate::output::say;
use crate::progress::reporter;
use crate::run::announce;
use crate::signals::Signals;
use crate::work::watch::showing_progress;

#[derive(Default)]
struct Messages {
    is_ready: Arc<Notify>,
}

impl Report for Messages {
    fn begin(&self, plan: &mut Plan) -> WorkProgress {
        let progress = WorkProgress::new();
        if !plan.config.quiet {
            plan.observer = Arc::new(reporter());
            let shown = progress.clone();
            let is_ready = self.is_ready.clone();
            tokio::spawn(async move { showing_progress(&shown, false, is_ready.notified()).await });
        }
        progress
    }

    fn note(&self, sentence: String) {
        say(sentence);
    }

    fn ready(&self, plan: &Plan, sandbox: &dyn Sandbox, ports: &[ForwardedPort]) {
        self.is_ready.notify_one();
        announce(&plan.config, sandbox, ports);
    }
}

pub(crate) async fn supervise(name: &str, store: &Path) -> Result<u8> {
    let named = NamedSandbox::open(&Store::open(store)?, name)?;
    let mut signals = Signals::catch()?;
    let shutdown = async {
        signals.interruption().await;
    };
    named.serve_as_started(&Messages::default(), shutdown).await.map(|()| 0)
}
