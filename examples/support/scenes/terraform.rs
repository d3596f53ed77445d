//! A configuration, and a model that plans it and then tries to apply a larger one.

use cofferdam::tools::Reply;
use tempfile::TempDir;

use crate::support::model::{Model, run};
use crate::support::{Result, directory};

pub(crate) struct Scene {
    pub(crate) project: TempDir,
    pub(crate) model: Model,
}

impl Scene {
    pub(crate) fn set_up() -> Result<Self> {
        let configuration = "resource \"terraform_data\" \"size\" {\ninput=\"small\"\n}\n";
        let model = Model::stand_in(vec![
            run("terraform fmt && terraform init >/dev/null && terraform validate"),
            run("terraform plan -out plan >/dev/null"),
            run("sed -i s/small/huge/ main.tf; terraform apply -auto-approve"),
        ])?;
        Ok(Self { project: directory(&[("main.tf", configuration)])?, model })
    }

    pub(crate) fn check(&self, replies: &[Reply], state: &str) {
        assert!(replies.iter().map(Reply::is_error).eq([false, false, true]));
        assert!(state.contains("small") && !state.contains("huge"));
    }
}
