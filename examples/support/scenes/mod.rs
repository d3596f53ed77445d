//! For each example: the files, the mocked services and the scripted model that it runs against, and the
//! checks of its outcome. None of this belongs in an application.

pub(crate) mod code_review;
pub(crate) mod coding_agent;
pub(crate) mod finops;
pub(crate) mod incident;
pub(crate) mod many_agents;
pub(crate) mod parallel_attempts;
pub(crate) mod terraform;
