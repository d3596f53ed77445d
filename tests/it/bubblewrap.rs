//! The example backend, which proves the kit. It refuses root, so `scripts/test-unprivileged` runs these.

#[path = "../../examples/bubblewrap/backend.rs"]
mod backend;

use backend::Bubblewrap;

use crate::support::on_host;

mod conformance {
    cofferdam::__conformance_cases!(crate::end_to_end::on_request, super::with_rust());
}

fn with_rust() -> Bubblewrap {
    let sysroot = on_host("/".as_ref(), "rustc --print sysroot");
    Bubblewrap { toolchains: vec![sysroot.trim().into()] }
}
