//! Billing data, and a model that sums it, draws it and then tries to change it.

use std::fs::read_to_string;
use std::path::PathBuf;

use cofferdam::tools::Reply;
use tempfile::TempDir;

use crate::support::model::{Model, run};
use crate::support::{Result, directory};

pub(crate) struct Scene {
    pub(crate) billing: PathBuf,
    pub(crate) reports: TempDir,
    pub(crate) model: Model,
    _data: TempDir,
}

impl Scene {
    pub(crate) fn set_up() -> Result<Self> {
        let data = directory(&[("usage.csv", "compute,120\nstorage,30\ncompute,80\n")])?;
        let python = |code: &str| ("run_python", serde_json::json!({ "code": code }));
        let model = Model::stand_in(vec![
            python(
                "import os, pandas\n\
                 usage = pandas.read_csv(os.environ['BILLING'], names=['service', 'cost'])\n\
                 totals = usage.groupby('service').sum()\n\
                 totals.to_csv('report.txt', sep=' ', header=False)\n\
                 totals",
            ),
            python("totals.plot.barh(title='Cost by service').figure.savefig('chart.png')"),
            run(r#"echo compute,-200 >> "$BILLING""#),
        ])?;
        Ok(Self {
            billing: data.path().join("usage.csv"),
            reports: directory(&[])?,
            model,
            _data: data,
        })
    }

    pub(crate) fn check(&self, replies: &[Reply]) -> Result {
        if replies[0].is_error() || replies[1].is_error() {
            return Err("the sandbox's python3 needs pandas and matplotlib".into());
        }
        assert_eq!(replies[1].images().len(), 1);
        assert!(std::fs::read(self.reports.path().join("chart.png"))?.starts_with(b"\x89PNG"));
        assert_eq!(
            read_to_string(self.reports.path().join("report.txt"))?,
            "compute 200\nstorage 30\n"
        );
        assert!(replies[2].is_error() && !read_to_string(&self.billing)?.contains("-200"));
        Ok(())
    }
}
