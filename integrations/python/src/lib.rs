//! The native half of the Python package. The public API is in `python/cofferdam`.
//!
//! Every operation that waits returns a `Call`, which Python either blocks on or awaits. No thread
//! of ours ever enters Python, so none can be caught inside it when the interpreter exits.
#![forbid(unsafe_code)]

mod call;
mod callbacks;
mod errors;
mod images;
mod named;
mod options;
mod process;
mod runtime;
mod sandbox;
mod tools;
mod work;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        call::Call,
        callbacks::{Inbox, Question},
        images::Images,
        named::{amend_named, create_named, remove_named, start_named, stop_named},
        options::Policy,
        process::{Command, Process},
        sandbox::{Events, Port, Sandbox, Snapshot},
        tools::{Interpreter, Toolbox},
        work::{Changes, Store},
    };
}
