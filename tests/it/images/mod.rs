//! Images with no engine, root inside, and kept environments.

mod environment;
pub(crate) mod fixtures;
mod process;
mod registry;
mod root;
mod small;
mod store;

mod conformance {
    fn run(case: &'static str) {
        if let Some(backend) = super::fixtures::on_debian("debian.tar") {
            cofferdam::conformance::__run(backend, case);
        }
    }

    cases_that_depend_on_it!($ run; commands, confinement, software, workspace, reach);
}
