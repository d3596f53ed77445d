//! Ways in to the private parsers, for `scripts/fuzz`.

use crate::git::index;
use crate::state::Origin;

/// Marking entries must keep an index readable.
pub fn git_index(bytes: &[u8]) {
    index::staged_digest(bytes);
    let is_readable =
        |bytes: &[u8]| index::entries(bytes, |entry| drop(entry.object_id())).is_some();
    if let Some(marked) = index::assume_unchanged(bytes.into(), true, |_| true) {
        assert_eq!(is_readable(&marked), is_readable(bytes));
    }
}

/// Reads the body of the state of saved work, which begins with its origin.
pub fn origin(bytes: &[u8]) {
    postcard::from_bytes::<Origin>(bytes).ok();
}
