//! Looks users up in the image's own account files.

use std::io::Read;

use cofferdam_wire::Fault;
use rustix::fs::{CWD, OFlags};

use crate::error::{Result, failure};
use crate::files::open_regular;

const LARGEST_FILE: u64 = 4 << 20;

#[derive(Debug, PartialEq)]
pub(crate) struct Account {
    pub(crate) name: String,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// The further groups that list the user.
    pub(crate) groups: Vec<u32>,
    pub(crate) home: String,
    pub(crate) shell: String,
}

impl Account {
    /// Finds a user by name or id.
    pub(crate) fn find(user: &str) -> Result<Self> {
        Self::parse(user, &read("/etc/passwd"), &read("/etc/group"))
            .ok_or_else(|| failure(Fault::Other, format!("the image has no user named {user:?}")))
    }

    /// Root and plain ids need no entry, since a small image has no account files.
    pub(crate) fn parse(user: &str, users: &str, groups: &str) -> Option<Self> {
        // As with an engine, `USER:GID` names the only group.
        if let Some((user, gid)) = user.split_once(':') {
            let gid = gid.parse().ok().filter(|gid| *gid != u32::MAX)?;
            return Some(Self { gid, ..Self::parse(user, users, "")? });
        }
        let id = if user == "root" { Some(0) } else { user.trim_start_matches('#').parse().ok() };
        // To the kernel, the highest id means "leave it as it is".
        let id = id.filter(|id| *id != u32::MAX);
        let mut entries = users.lines().filter_map(Self::from_line);
        let listed = entries.find(|entry| id.map_or(entry.name == user, |id| entry.uid == id));
        let mut account = listed.or_else(|| id.map(Self::unlisted))?;
        for line in groups.lines() {
            if let [_, _, gid, members] = line.split(':').collect::<Vec<_>>()[..]
                && members.split(',').any(|member| member == account.name)
            {
                account.groups.extend(gid.parse::<u32>());
            }
        }
        Some(account)
    }

    fn from_line(line: &str) -> Option<Self> {
        let [name, _, uid, gid, _, home, shell] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let id = |text: &str| text.parse().ok().filter(|id| *id != u32::MAX);
        Some(Self {
            name: name.into(),
            uid: id(uid)?,
            gid: id(gid)?,
            groups: Vec::new(),
            home: home.into(),
            shell: if shell.is_empty() { "/bin/sh" } else { shell }.into(),
        })
    }

    fn unlisted(id: u32) -> Self {
        let (name, home) = if id == 0 { ("root".into(), "/root") } else { (id.to_string(), "/") };
        Self {
            name,
            uid: id,
            gid: id,
            groups: Vec::new(),
            home: home.into(),
            shell: "/bin/sh".into(),
        }
    }
}

/// A file that is missing or is no regular one lists nobody.
fn read(path: &str) -> String {
    let mut bytes = Vec::new();
    if let Ok(file) = open_regular(CWD, path, OFlags::RDONLY) {
        file.take(LARGEST_FILE).read_to_end(&mut bytes).ok();
    }
    String::from_utf8_lossy(&bytes).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_user_is_found_by_name_and_id_among_any_other_lines(noise in "[a-c:,\n]{0,60}", uid in 1u32..70_000) {
            let users = format!("{noise}\nweb:x:{uid}:7::/srv:\n{noise}");
            let groups = format!("{noise}\nlogs:x:4:other,web\nwebs:x:5:webmaster\n");
            let account = Account::parse("web", &users, &groups).unwrap();
            prop_assert_eq!((account.uid, account.gid, &account.groups[..], &*account.shell), (uid, 7, &[4][..], "/bin/sh"));
            prop_assert_eq!(Account::parse(&uid.to_string(), &users, &groups), Some(account));
            prop_assert_eq!(Account::parse("root", &users, &groups).unwrap().uid, 0);
            prop_assert_eq!(Account::parse("absent", &users, &groups), None);
            prop_assert_eq!(Account::parse("4294967295", &users, &groups), None);
        }
    }
}
