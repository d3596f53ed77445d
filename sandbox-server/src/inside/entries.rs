//! The calls on files that move no content.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::body::Body;
use axum::extract::Extension;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use cofferdam::{Error, FileType, Metadata, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Live;
use super::rpc::Unary;
use super::user::{self, User};
use crate::refusal::{Answer, Refusal, read_json};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Call {
    path: String,
    depth: usize,
    source: String,
    destination: String,
}

pub(super) fn router() -> Router {
    Router::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/ListDir", post(list))
        .route("/filesystem.Filesystem/MakeDir", post(make_directory))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
}

fn is_missing(error: &Error) -> bool {
    matches!(error.io_kind(), Some(ErrorKind::NotFound | ErrorKind::NotADirectory))
}

/// A link is described as what it leads to, if it leads anywhere. The library does not tell a file's owner.
async fn describe(sandbox: &dyn Sandbox, own: &Metadata) -> Value {
    let is_link = own.file_type == FileType::Symlink;
    let target = if is_link { sandbox.stat_target(&own.path).await.ok() } else { None };
    let shown = target.as_ref().unwrap_or(own);
    let (kind, letter) = match shown.file_type {
        FileType::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        FileType::Symlink => ("FILE_TYPE_SYMLINK", 'L'),
        _ => ("FILE_TYPE_FILE", '-'),
    };
    let bits = "rwxrwxrwx"
        .char_indices()
        .map(|(at, bit)| if shown.mode & (0o400 >> at) == 0 { '-' } else { bit });
    // A sandbox can give a file any time, and the protocol has none before 1970 or after 9999.
    let modified = shown
        .modified
        .clamp(UNIX_EPOCH, UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799));
    json!({
        "name": own.path.file_name().unwrap_or_default().to_string_lossy(),
        "path": own.path.to_string_lossy(),
        "type": kind,
        "size": shown.size.to_string(),
        "mode": shown.mode & 0o777,
        "permissions": std::iter::once(letter).chain(bits).collect::<String>(),
        "modifiedTime": humantime::format_rfc3339_nanos(modified).to_string(),
        "isSymlink": is_link,
        "symlinkTarget": own.link_target.as_ref().map(|target| target.to_string_lossy()),
    })
}

async fn entry_at(sandbox: &dyn Sandbox, path: &Path) -> Unary {
    let metadata = sandbox
        .stat(path)
        .await
        .map_err(|error| if is_missing(&error) { Refusal::missing(error) } else { error.into() })?;
    Ok(Json(json!({ "entry": describe(sandbox, &metadata).await })))
}

/// All that is at most `depth` levels beneath a directory, sorted by path. No link beneath it is followed.
pub(super) async fn walk(
    sandbox: &dyn Sandbox,
    top: &Path,
    depth: usize,
    most: usize,
) -> Answer<Vec<Metadata>> {
    let mut found = Vec::new();
    let mut pending = vec![(top.to_owned(), 1)];
    while let Some((directory, level)) = pending.pop() {
        let entries = match sandbox.list(&directory).await {
            // A command has removed it meanwhile.
            Err(error) if level > 1 && is_missing(&error) => continue,
            entries => entries?,
        };
        for mut entry in entries {
            entry.path = directory.join(entry.path.file_name().unwrap_or_default());
            if entry.file_type == FileType::Directory && level < depth {
                pending.push((entry.path.clone(), level + 1));
            }
            found.push(entry);
        }
        if found.len() > most {
            return Err(Refusal::invalid(format!(
                "there are more than {most} files beneath {}",
                top.display()
            )));
        }
    }
    found.sort_by(|first, second| first.path.cmp(&second.path));
    Ok(found)
}

async fn stat(Extension(live): Extension<Arc<Live>>, headers: HeaderMap, body: Body) -> Unary {
    let call: Call = read_json(body).await?;
    entry_at(&*live.sandbox, &User::of(&headers)?.locate(&call.path)).await
}

async fn list(Extension(live): Extension<Arc<Live>>, headers: HeaderMap, body: Body) -> Unary {
    const MOST_LISTED: usize = 200_000;
    let call: Call = read_json(body).await?;
    let path = User::of(&headers)?.locate(&call.path);
    let mut entries = Vec::new();
    for entry in walk(&*live.sandbox, &path, call.depth, MOST_LISTED).await? {
        entries.push(describe(&*live.sandbox, &entry).await);
    }
    Ok(Json(json!({ "entries": entries })))
}

async fn make_directory(
    Extension(live): Extension<Arc<Live>>,
    headers: HeaderMap,
    body: Body,
) -> Unary {
    let call: Call = read_json(body).await?;
    let user = User::of(&headers)?;
    let path = user.locate(&call.path);
    let sandbox = &*live.sandbox;
    if sandbox.stat_target(&path).await.is_ok_and(|found| found.file_type == FileType::Directory) {
        return Err(Refusal::new(StatusCode::CONFLICT, "the directory exists").into());
    }
    match user.script(r#"mkdir -p "$1""#, &[&path]) {
        Some(command) => user::check(&sandbox.exec(command).await?)?,
        None => sandbox.create_dir(&path).await?,
    }
    entry_at(sandbox, &path).await
}

async fn rename(Extension(live): Extension<Arc<Live>>, headers: HeaderMap, body: Body) -> Unary {
    const SCRIPT: &str = r#"mkdir -p "${2%/*}/" && mv -fT "$1" "$2""#;
    let call: Call = read_json(body).await?;
    let user = User::of(&headers)?;
    let source = user.locate(&call.source);
    let destination = user.locate(&call.destination);
    let sandbox = &*live.sandbox;
    if let Some(command) = user.script(SCRIPT, &[&source, &destination]) {
        user::check(&sandbox.exec(command).await?)?;
        return entry_at(sandbox, &destination).await;
    }
    sandbox.stat(&source).await?;
    sandbox.create_dir(destination.parent().unwrap_or(&destination)).await?;
    match sandbox.rename(&source, &destination).await {
        // To E2B's programs, the home and `/tmp` are one file system.
        Err(error) if error.io_kind() == Some(ErrorKind::CrossesDevices) => {
            let command = cofferdam::Command::shell(SCRIPT).arg("sh").args([&source, &destination]);
            user::check(&sandbox.exec(command).await?)?;
        }
        renamed => renamed?,
    }
    entry_at(sandbox, &destination).await
}

/// It is no error if there is nothing to remove.
async fn remove(Extension(live): Extension<Arc<Live>>, headers: HeaderMap, body: Body) -> Unary {
    let call: Call = read_json(body).await?;
    if call.path.is_empty() {
        return Err(Refusal::invalid("the path is empty").into());
    }
    let user = User::of(&headers)?;
    let path = user.locate(&call.path);
    match user.script(r#"rm -rf "$1""#, &[&path]) {
        Some(command) => user::check(&live.sandbox.exec(command).await?)?,
        None => match live.sandbox.remove(&path).await {
            Err(error) if !is_missing(&error) => return Err(error.into()),
            _ => {}
        },
    }
    Ok(Json(json!({})))
}
