//! The native half of the Python package. The public API is in `python/cofferdam`.
//!
//! Every operation that waits returns a `Call`, which Python either blocks on or awaits. No thread
//! of ours ever enters Python, so none can be caught inside it when the interpreter exits.
#![forbid(unsafe_code)]

mod call;
mod callbacks;
mod errors;
mod images;
mod options;
mod process;
mod runtime;
mod sandbox;
mod tools;
mod work;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::callbacks::{Inbox, Question};
    #[pymodule_export]
    use crate::images::Images;
    #[pymodule_export]
    use crate::options::Policy;
    #[pymodule_export]
    use crate::process::{Command, Process};
    #[pymodule_export]
    use crate::sandbox::{Events, Port, Sandbox, Snapshot};
    #[pymodule_export]
    use crate::tools::{Interpreter, Toolbox};
    #[pymodule_export]
    use crate::work::{Changes, Store};
}
