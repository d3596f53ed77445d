//! What a workspace needs to know about git, and the way home for commits.

pub(crate) mod clone;
mod command;
pub(crate) mod config;
pub(crate) mod control;
pub(crate) mod export;
pub(crate) mod import;
pub(crate) mod index;
pub(crate) mod link;
pub(crate) mod quarantine;
pub(crate) mod repository;
pub(crate) mod settings;
pub(crate) mod state;
mod target;

pub(crate) use command::{Git, is_installed};
