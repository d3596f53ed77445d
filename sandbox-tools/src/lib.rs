//! A sandbox as tools for an agent. It may use the core crate.
//!
//! ```
//! # use {cofferdam_runtime::Sandbox, cofferdam_tools::Toolbox, serde_json::json};
//! # async fn example(sandbox: Box<dyn Sandbox>) {
//! let toolbox = Toolbox::new(sandbox);
//! for tool in toolbox.definitions() {
//!     println!("{}: {}\n{}", tool.name(), tool.description(), tool.schema());
//! }
//! let reply = toolbox.call("run_command", json!({ "command": "ls" })).await;
//! println!("{}", reply.text());
//! # }
//! ```
#![forbid(unsafe_code)]

mod background;
mod changes;
mod excerpt;
mod files;
mod history;
mod instructions;
mod interpreter;
#[cfg(feature = "mcp")]
pub mod mcp;
mod reply;
#[cfg(feature = "rig-0-44")]
pub mod rig_0_44;
mod run;
mod schema;
mod session;
mod tool;
mod toolbox;

pub use interpreter::{Cell, Exception, Image, Interpreter, Printed, Table};
pub use reply::Reply;
pub use schema::SchemaDialect;
pub use tool::Definition;
pub use toolbox::Toolbox;
