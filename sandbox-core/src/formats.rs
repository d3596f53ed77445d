//! The two ways in which our types are shown, where a derived one will not do.

/// Has an enum display as the word that it is stored as, so that each variant has one name.
#[macro_export]
macro_rules! display_as_stored {
    ($type:ty) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, formatter)
            }
        }
    };
}

/// Implements `Debug` with only these fields or methods. The rest may be secret, or cannot be shown.
#[macro_export]
macro_rules! debug_shows {
    ($type:ident $(<$generic:tt>)? $(, $name:ident $(($($call:tt)*))?)*) => {
        impl$(<$generic>)? std::fmt::Debug for $type$(<$generic>)? {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter
                    .debug_struct(stringify!($type))
                    $(.field(stringify!($name), &self.$name$(($($call)*))?))*
                    .finish_non_exhaustive()
            }
        }
    };
}
