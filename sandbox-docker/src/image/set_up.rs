//! Runs the caller's script in an image, and keeps the result.

use cofferdam_host::contained::helper_plan;
use cofferdam_host::wire::OsBytes;
use cofferdam_host::{Launch, Role, SystemLayer};
use cofferdam_image::set_up;
use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Result, Sandbox};

use super::store::{Image, commit};
use crate::container::{self, ContainerPlan, Launched, Privileges};
use crate::engine::Engine;
use crate::options::Options;

pub(super) async fn run(
    options: &Options,
    engine: &Engine,
    spec: &Spec,
    image: &Image,
    script: &str,
    tag: &str,
) -> Result<()> {
    let mut guest = helper_plan(spec);
    guest.shared.push(OsBytes::new("/"));
    let mut launch = Launch { role: Role::SetUp, contained: Some(guest), ..Launch::default() };
    launch.env = image.env.clone();
    launch.system = Some(SystemLayer::default());
    launch.set([("HOME", "/root")]);
    let plan = ContainerPlan { privileges: Privileges::SetUp, ..image.container() };
    let work = async {
        let Launched { sandbox: builder, container_id: id } =
            container::launch(options, engine, spec, plan, launch).await?;
        let committed = async {
            set_up::execute(&*builder, set_up::command(script), &options.observer).await?;
            remove_secrets(&*builder).await?;
            commit(engine, &id, tag, None).await.map(drop)
        };
        committed.await.and(builder.destroy().await.map(drop))
    };
    set_up::recorded(spec, &options.image, script, work).await
}

/// The engine commits all that the script has written, so each file that has a secret must go first.
async fn remove_secrets(builder: &dyn Sandbox) -> Result<()> {
    let place = OwnedDirectory::new(&temporary_directory(), "set-up")?;
    for path in builder.save_system_layer(&place.path().join("layer")).await?.left_out {
        builder.remove(std::path::Path::new("/").join(path)).await?;
    }
    Ok(())
}
