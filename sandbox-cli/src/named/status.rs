//! What `cofferdam ls` shows of a named sandbox.

use std::time::{Duration, SystemTime};

use cofferdam::named::NamedSandbox;
use cofferdam::{CurrentUsage, Error, Result, Sandbox};

/// A supervisor that takes longer is starting, stopping or suspended, and must not hold up the list.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Status {
    pub(crate) name: String,
    pub(crate) state: &'static str,
    pub(crate) created: Option<SystemTime>,
    pub(crate) workspace: Option<String>,
    pub(crate) work_ids: Vec<String>,
    pub(crate) current_usage: Option<CurrentUsage>,
    pub(crate) waiting_approvals: Option<usize>,
    pub(crate) problem: Option<String>,
}

impl Status {
    pub(crate) async fn of(named: NamedSandbox) -> Self {
        let mut status = Self { name: named.name().into(), state: "unreadable", ..Self::default() };
        if let Err(error) = status.fill_in(&named).await {
            status.problem = Some(error.to_string());
        }
        status
    }

    async fn fill_in(&mut self, named: &NamedSandbox) -> Result<()> {
        let record = named.record()?;
        self.created = Some(record.created);
        self.work_ids = record.work;
        self.workspace = record.config.workspace.map(|path| path.to_string_lossy().into());
        self.problem = record.problem;
        if !named.is_running() {
            self.state = "stopped";
            return Ok(());
        }
        self.state = "busy";
        let ask = async {
            let sandbox = named.connect().await?;
            self.current_usage = Some(sandbox.current_usage().await?);
            // There is no list if the requests go to Slack or a webhook.
            self.waiting_approvals =
                sandbox.waiting_approvals().await.ok().map(|waiting| waiting.len());
            self.state = "running";
            Ok::<_, Error>(sandbox)
        };
        let answered = tokio::time::timeout(ANSWER_TIMEOUT, ask).await;
        let sandbox = answered.map_err(|_| {
            Error::Other("its supervisor has not answered; it may be starting or stopping".into())
        })??;
        // Listing the changes renews their counts in the store. If that is slow, the last ones stand.
        tokio::time::timeout(ANSWER_TIMEOUT, sandbox.changed_files()).await.ok();
        Ok(())
    }
}
