//! A forge, which is git's own server with a mock of the API around it, and a model that fixes its bug.

use std::path::PathBuf;

use cofferdam::tools::Reply;
use serde_json::json;
use tempfile::TempDir;

use crate::support::mock::{self, Mock};
use crate::support::model::{Model, run};
use crate::support::{Result, directory, on_host};

pub(crate) struct Scene {
    /// The forge's host and port.
    pub(crate) forge: String,
    pub(crate) token_file: PathBuf,
    pub(crate) model: Model,
    server: Mock,
    files: TempDir,
}

impl Scene {
    pub(crate) fn set_up() -> Result<Self> {
        let files = directory(&[
            ("add.sh", "echo $(($1 - $2))\n"),
            ("test.sh", "test $(sh add.sh 2 3) = 5\n"),
        ])?;
        on_host(
            files.path(),
            "git init -qb main; git add .; git -c user.name=x -c user.email=x commit -qm Start
             git clone -q --bare . app.git
             printf the-real-token > token",
        )?;
        let root = files.path().to_owned();
        let server = mock::serve(move |request| match request.line.as_str() {
            "GET /issues/1" => mock::json(json!({ "title": "add.sh subtracts; see test.sh" })),
            "POST /pulls" => mock::json(json!({ "number": 2 })),
            _ => mock::git(&root, request),
        })?;
        let forge = server.address.to_string();
        let model = match Model::from_environment() {
            Some(real) => real,
            None => scripted_model(&forge)?,
        };
        Ok(Self { forge, token_file: files.path().join("token"), model, server, files })
    }

    pub(crate) fn check(&self, replies: &[Reply]) -> Result {
        on_host(self.files.path(), "git -C app.git show fix:add.sh > add.sh; sh test.sh")?;
        let pull = self.server.requests.try_iter().find(|request| request.line == "POST /pulls");
        assert_eq!(pull.ok_or("no pull request")?.header("authorization"), "Bearer the-real-token");
        assert!(replies.iter().all(|reply| !reply.text().contains("the-real-token")));
        Ok(())
    }
}

fn scripted_model(forge: &str) -> Result<Model> {
    let commit = "git -c user.name=coder -c user.email=coder commit -qam Add";
    Model::stand_in(vec![
        run(format!("curl -fsS http://{forge}/issues/1; git clone -q http://{forge}/app.git .")),
        run("sh test.sh"),
        ("edit_file", json!({ "path": "add.sh", "old_text": " - ", "new_text": " + " })),
        run(format!("sh test.sh && git checkout -qb fix && {commit} && git push -q origin fix")),
        run(format!(
            r#"curl -fsS http://{forge}/pulls -d '{{"head": "fix"}}'; echo " $FORGE_TOKEN""#
        )),
    ])
}
