//! A model that writes a file and runs a command.

use cofferdam::tools::Reply;
use serde_json::json;

use crate::support::Result;
use crate::support::model::{Model, run};

pub(crate) fn model() -> Result<Model> {
    Model::stand_in(vec![("write_file", json!({ "path": "notes", "content": "text" })), run("ls")])
}

/// The coder may do both, the writer only the first, and the tester only the second.
pub(crate) fn check(replies: [Vec<Reply>; 3]) {
    let worked =
        replies.map(|replies| replies.iter().map(|reply| !reply.is_error()).collect::<Vec<_>>());
    assert_eq!(worked, [[true, true], [true, false], [false, true]]);
}
