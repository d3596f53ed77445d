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
mod files;
mod host;
mod limits;
mod plan;
mod profile;
mod project_home;
mod rules;
mod settings;
mod values;
mod workspace;

pub use agent::Agent;
pub(crate) use amended::AmendedPolicy;
pub use amended::Amendments;
pub use backends::accept_weaker_tier;
pub use files::Machine;
pub use host::{find_program, repository_around};
pub use limits::Purpose;
pub use plan::Plan;
pub use settings::Config;
pub use values::{
    BackendKind, Mode, NamedVolume, PublishedPort, PullWhen, TierKind, Time, Variable,
};

fn usage(reason: impl Into<String>) -> crate::Error {
    crate::Error::invalid("usage", reason)
}
