//! Billing data, and a model that sums it and then tries to change it.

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
        let sum =
            r#"awk -F, '{ sum[$1] += $2 } END { for (s in sum) print s, sum[s] }' "$BILLING""#;
        let model = Model::stand_in(vec![
            run(format!("{sum} | sort | tee report.txt")),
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
        assert_eq!(
            read_to_string(self.reports.path().join("report.txt"))?,
            "compute 200\nstorage 30\n"
        );
        assert!(replies[1].is_error() && !read_to_string(&self.billing)?.contains("-200"));
        Ok(())
    }
}
