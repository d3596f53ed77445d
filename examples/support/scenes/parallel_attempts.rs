//! A project with a bug, and three models of which one fixes it.

use serde_json::json;
use tempfile::TempDir;

use crate::support::model::Model;
use crate::support::{Result, directory, on_host};

pub(crate) struct Scene {
    pub(crate) project: TempDir,
    pub(crate) models: Vec<Model>,
}

impl Scene {
    pub(crate) fn set_up() -> Result<Self> {
        let mut models = Vec::new();
        for operator in ["*", "+", "/"] {
            let fix =
                json!({ "path": "add.sh", "content": format!("echo $(($1 {operator} $2))\n") });
            models.push(Model::stand_in(vec![("write_file", fix)])?);
        }
        Ok(Self { project: directory(&[("add.sh", "echo $(($1 - $2))\n")])?, models })
    }

    pub(crate) fn check(&self) -> Result {
        assert_eq!(on_host(self.project.path(), "sh test.sh; sh add.sh 20 22")?, "42\n");
        Ok(())
    }
}
