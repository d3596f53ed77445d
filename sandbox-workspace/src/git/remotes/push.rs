//! Takes a sandbox's push, verifies it, puts each move to the gate, and only then passes all of it on.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader};
use std::sync::Arc;

use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_runtime::backend::GitClient;
use cofferdam_runtime::text::{first_few, printable};
use cofferdam_runtime::{Action, Error, Push, Result, Verdict};

use super::mirror::{Mirror, Refs, make_object_directory};
use super::packets::{self, FLUSH, line};
use super::upstream::NAME;
use super::{Remotes, record_end};
use crate::blocking::run_blocking;
use crate::git::spool::Spool;
use crate::git::{Git, history};

/// Each takes several runs of git to examine.
const MOST_REFS: usize = 200;

/// We write this list ourselves, since git's would also name the user's own branches.
pub(super) fn listing(refs: &Refs, is_sha256: bool) -> Vec<u8> {
    let (format, digits) = if is_sha256 { ("sha256", 64) } else { ("sha1", 40) };
    let mut lines: Vec<String> = refs.iter().map(|(name, id)| format!("{id} {name}")).collect();
    if lines.is_empty() {
        lines.push(format!("{} capabilities^{{}}", "0".repeat(digits)));
    }
    lines[0] += &format!("\0report-status delete-refs atomic ofs-delta object-format={format}");
    (lines.iter().map(|text| line(text)).collect::<String>() + FLUSH).into()
}

/// Reads `OLD NEW NAME`, in which zeros stand for no id.
fn parse_move(remote: &str, text: &str) -> Option<Push> {
    let [before, after, name] = text.split('\0').next()?.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let id = |text: &str| {
        let is_id =
            [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_id.then(|| text.contains(|digit| digit != '0').then(|| text.to_ascii_lowercase()))
    };
    let mut push = Push::default();
    push.remote = remote.into();
    push.reference = name.into();
    push.before = id(before)?;
    push.after = id(after)?;
    Some(push)
}

fn read_moves(remote: &str, request: &mut impl BufRead) -> io::Result<Vec<Push>> {
    let lines = packets::read_list(request)?;
    // A shallow repository first says where its history ends. The mirror has the rest.
    let moves = lines.iter().filter(|text| !text.starts_with("shallow "));
    let moves: Option<_> = moves.map(|text| parse_move(remote, text)).collect();
    moves.ok_or_else(|| io::Error::other("it names its refs in an unknown form"))
}

impl Remotes {
    /// Returns the report for the sandbox's git.
    pub(super) async fn push(
        &self,
        remote: &str,
        mirror: Arc<Mirror>,
        request: Spool,
        client: &dyn GitClient,
    ) -> Result<Vec<u8>> {
        let mut request = BufReader::new(request);
        let moves = read_moves(remote, &mut request)
            .map_err(|error| Error::io("read", "the push", error))?;
        // Before a large push, git tries the way with an empty one.
        if moves.is_empty() {
            return Ok(Vec::new());
        }
        let names: Vec<String> = moves.iter().map(|push| push.reference.clone()).collect();
        let outcome = self.carry_out(mirror, moves, request, client).await;
        let mut report = line("unpack ok");
        for name in names {
            report += &match &outcome {
                Ok(()) => line(&format!("ok {name}")),
                Err(error) => {
                    line(&format!("ng {name} cofferdam: {}", printable(error.to_string())))
                }
            };
        }
        Ok((report + FLUSH).into())
    }

    async fn carry_out(
        &self,
        mirror: Arc<Mirror>,
        moves: Vec<Push>,
        pack: BufReader<Spool>,
        client: &dyn GitClient,
    ) -> Result<()> {
        let refs = mirror.refs().await;
        let git = mirror.git()?;
        let (objects, moves) = run_blocking(move || {
            let objects = OwnedDirectory::new(&temporary_directory(), "push")?;
            let moves = examine(git, objects.path(), &refs, moves, pack);
            Ok((objects, moves.map_err(|error| Error::io("accept", "the push", error))?))
        })
        .await?;

        let mut actions = Vec::new();
        for push in &moves {
            let action = Action::Push(push.clone());
            let hidden = push.paths.iter().filter(|path| self.source.origin.conceals(path));
            let hidden: Vec<_> = hidden.cloned().collect();
            if !hidden.is_empty() {
                let reason = format!("it changes what is hidden: {}", first_few(&hidden));
                return Err(self.traffic.refuse(&action, "git.hidden", reason).await);
            }
            actions.push(action);
        }
        // Nobody is asked about a push that would be refused in any case.
        actions.sort_by_cached_key(|action| {
            self.traffic.gate().decide(action).verdict() != Verdict::Deny
        });
        let mut permits = Vec::new();
        for action in &actions {
            permits.push(client.admit(action).await?);
        }

        // Once it has begun, the push goes on without its client, so that the log says how it ended.
        let traffic = self.traffic.clone();
        let sending = tokio::spawn(async move {
            let sent = send(&mirror, &objects, &moves).await;
            for permit in permits {
                // The remote has answered, so a failed record can no longer stop the push.
                record_end(&traffic, permit, sent.as_ref().err()).await.ok();
            }
            sent
        });
        sending.await.map_err(Error::other)?
    }
}

/// Takes the objects into a directory of their own, and works out from those what each move does.
fn examine(
    mirror: Git,
    objects: &std::path::Path,
    refs: &Refs,
    mut moves: Vec<Push>,
    mut pack: impl BufRead,
) -> io::Result<Vec<Push>> {
    if moves.len() > MOST_REFS {
        return Err(io::Error::other(format!("it may move at most {MOST_REFS} refs")));
    }
    make_object_directory(objects, Some(&mirror.directory().join("objects")))?;
    let git = mirror.with("GIT_OBJECT_DIRECTORY", objects);
    if !pack.fill_buf()?.is_empty() {
        git.bytes(&["index-pack", "--stdin", "--fix-thin", "--fsck-objects"], pack)?;
    }
    let known: String = refs.values().map(|id| format!("^{id}\n")).collect();
    let mut names = HashSet::new();
    for push in &mut moves {
        let name = &push.reference;
        let is_branch_or_tag = push.branch().or(push.tag()).is_some();
        if !is_branch_or_tag || git.text(&["check-ref-format", name]).is_err() {
            return Err(io::Error::other("only branches and tags can be pushed"));
        }
        if !names.insert(name.clone()) || refs.get(name) != push.before.as_ref() {
            return Err(io::Error::other(format!(
                "{name} has moved meanwhile; fetch, and try again"
            )));
        }
        describe(&git, push, &known)?;
    }
    Ok(moves)
}

/// `known` are the revisions that leave out what the remote has.
fn describe(git: &Git, push: &mut Push, known: &str) -> io::Result<()> {
    let Some(after) = &push.after else { return Ok(()) };
    // A tag of a file or of a directory would get past the rules on paths.
    let tip =
        git.optional_text(&["rev-parse", "--quiet", "--verify", &format!("{after}^{{commit}}")]);
    let tip = tip.ok().flatten().ok_or_else(|| io::Error::other("only commits can be pushed"))?;
    let older = push.branch().and(push.before.as_ref());
    let left_out = older.map_or_else(|| known.into(), |before| format!("^{before}\n"));
    let (commits, mut paths) = history::summary(git, &format!("{tip}\n{left_out}"))?;
    if older.is_some() {
        paths.extend(history::paths_between(git, &push.before, &push.after)?);
    }
    push.is_forced = push
        .before
        .as_ref()
        .is_some_and(|before| push.tag().is_some() || !git.is_ancestor(before, &tip));
    push.commits = commits;
    push.paths = paths.into_iter().collect();
    Ok(())
}

/// The remote takes all of the moves or none, and each only from the id that was approved.
async fn send(mirror: &Mirror, objects: &OwnedDirectory, moves: &[Push]) -> Result<()> {
    let mut arguments =
        vec!["push".to_owned(), "--quiet".into(), "--no-verify".into(), NAME.into()];
    if moves.len() > 1 {
        arguments.push("--atomic".into());
    }
    for Push { reference, before, after, .. } in moves {
        arguments.push(format!(
            "--force-with-lease={reference}:{}",
            before.as_deref().unwrap_or_default()
        ));
        arguments.push(format!("{}:{reference}", after.as_deref().unwrap_or_default()));
    }
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let sent = mirror.upstream.run(mirror.git()?.directory(), objects.path(), &arguments).await;
    sent.map_err(|error| Error::io("push to", "the remote", error))
}
