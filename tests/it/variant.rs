//! The conformance suite on a variant of a backend that passes all of it.

/// Defines a test for each case. Those of other subjects than the named ones cannot depend on the
/// variant, and run only on request. The first argument is a dollar sign, for the macros inside.
macro_rules! cases_that_depend_on_it {
    ($d:tt $run:path; $($chosen:ident),+) => {
        macro_rules! one_subject {
            $(($chosen: $d($d case:ident),+) => {$d(
                #[test]
                fn $d case() {
                    $run(stringify!($d case));
                }
            )+};)+
            ($d other:ident: $d($d case:ident),+) => {$d(
                #[test]
                #[ignore = "it does not depend on this variant"]
                fn $d case() {
                    $run(stringify!($d case));
                }
            )+};
        }
        macro_rules! all_subjects {
            ($d unused:expr; $d($d subject:ident: $d($d case:ident),+;)+) => {
                $d(one_subject! { $d subject: $d($d case),+ })+
            };
        }
        cofferdam::__conformance_cases!(all_subjects, ());
    };
}
