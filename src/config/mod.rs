//! One description of a sandbox, whether it comes from flags, a file, Python or a program.
//!
//! A [`Config`] is plain data. A [`Plan`] adds what is not, such as a store or an approver, and makes the
//! builder.
//!
//! ```
//! use cofferdam::config::{Config, Plan};
//!
//! let mut config = Config::default();
//! config.policy.push("coding".into());
//! config.memory = Some("1GiB".parse()?);
//! let builder = Plan::new(config).builder()?;
//! # Ok::<(), cofferdam::Error>(())
//! ```
//!
//! Nothing here reads the user's file or the machine's unless it is asked to, so that a user's grants
//! never widen an application by themselves.

mod agent;
mod amended;
mod approvers;
mod backends;
mod carried;
mod ceiling;
mod collectors;
#[cfg_attr(not(all(feature = "build", target_os = "linux")), path = "no_devcontainer.rs")]
mod devcontainer;
mod files;
mod host;
mod limits;
mod login;
mod machine;
mod plan;
mod profile;
mod project_entry;
mod project_home;
mod rules;
mod settings;
mod values;
mod workspace;

pub use agent::Agent;
pub use amended::Amendments;
pub(crate) use amended::{AmendedPolicy, Questions, endpoint_of};
pub use backends::accept_weaker_tier;
pub use host::{find_program, repository_around};
pub use limits::Purpose;
pub use machine::Machine;
pub use plan::Plan;
pub(crate) use project_entry::allow_for_project;
pub use settings::Config;
pub use values::{
    BackendKind, Mode, NamedVolume, PublishedPort, PullWhen, TierKind, Time, Variable,
};

fn usage(reason: impl Into<String>) -> crate::Error {
    crate::Error::invalid("usage", reason)
}
