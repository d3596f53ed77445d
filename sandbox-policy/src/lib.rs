//! Rules, policy files and presets. It may use the core crate, and does no I/O beyond loading.
//!
//! ```
//! use cofferdam_core::{Action, Policy, Verdict};
//! use cofferdam_policy::Rules;
//!
//! let rules = Rules::builder().command(Verdict::Ask, "kubectl").command(Verdict::Allow, "kubectl get").build()?;
//! assert_eq!(rules.decide(&Action::run("kubectl", ["-n", "web", "get", "pods"])).verdict(), Verdict::Allow);
//! assert_eq!(rules.decide(&Action::run("kubectl", ["-n", "get", "delete", "pods"])).verdict(), Verdict::Ask);
//! # Ok::<(), cofferdam_core::Error>(())
//! ```
#![forbid(unsafe_code)]

mod builder;
mod commands;
mod file;
mod git;
mod load;
mod names;
mod network;
mod paths;
mod reach;
mod rule;
mod rules;
mod suggest;
pub mod syntax;
#[cfg(test)]
mod tests;

pub use builder::RulesBuilder;
pub use rules::Rules;
pub use suggest::Suggestion;
