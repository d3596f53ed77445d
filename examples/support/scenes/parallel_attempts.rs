//! A project with two bugs, and models of which none fixes both.

use tempfile::TempDir;

use crate::support::model::{Model, run};
use crate::support::{Result, directory, on_host};

pub(crate) struct Scene {
    pub(crate) project: TempDir,
    pub(crate) rounds: Vec<Vec<Model>>,
}

fn model(commands: &[&str]) -> Result<Model> {
    Model::stand_in(commands.iter().copied().map(run).collect())
}

impl Scene {
    pub(crate) fn set_up() -> Result<Self> {
        let rounds = vec![
            vec![
                model(&["sed -i s/-/*/ add.sh"])?,
                model(&["sed -i s/-/+/ add.sh", "rm add.sh double.sh"])?,
            ],
            vec![model(&["sed -i s/3/4/ double.sh"])?, model(&["sed -i s/3/2/ double.sh"])?],
        ];
        let files = [("add.sh", "echo $(($1 - $2))\n"), ("double.sh", "echo $(($1 * 3))\n")];
        Ok(Self { project: directory(&files)?, rounds })
    }

    pub(crate) fn check(&self) -> Result {
        assert_eq!(on_host(self.project.path(), "sh add.sh 20 22; sh double.sh 21")?, "42\n42\n");
        Ok(())
    }
}
