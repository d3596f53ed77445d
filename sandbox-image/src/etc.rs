//! Generates the files in a sandbox's `/etc`, for every backend.

use std::fmt;

use cofferdam_wire::NAME_SERVER;
use cofferdam_wire::namespaces::SANDBOX_ID;

/// The name of the sandbox's user and group.
pub const USER: &str = "sandbox";
/// That user's home directory.
pub const HOME: &str = "/home/sandbox";
/// The sandbox's host name.
pub const HOSTNAME: &str = "cofferdam";
/// The file of further patterns for git to ignore. Every backend can write it after the start.
pub const GIT_IGNORE: &str = "/dev/shm/.cofferdam/gitignore";
/// The file of the user's own settings for git, which is written in the same way.
pub const GIT_SETTINGS: &str = "/dev/shm/.cofferdam/gitconfig";

/// How Cargo's settings begin while it cannot download.
pub const CARGO_OFFLINE: &str = "net.offline = true\n";

/// The directory of git's files, and of the gateway's.
pub const SETTINGS_DIRECTORY: &str = "/dev/shm/.cofferdam";

/// The settings that APT gets when root runs it. Ordinary commands cannot write them, because a hook
/// in there would run as root.
pub const ROOTS_APT_SETTINGS: &str = "/.cofferdam-apt.conf";

/// The variables that describe the sandbox's user.
pub const USER_VARIABLES: [(&str, &str); 6] = [
    ("HOME", HOME),
    ("USER", USER),
    ("LOGNAME", USER),
    ("SHELL", "/bin/sh"),
    // A git that was built from source would look elsewhere.
    ("GIT_CONFIG_SYSTEM", "/etc/gitconfig"),
    // Other ids do not exist here, and fakeroot would not pass over the error for that.
    ("FAKEROOTDONTTRYCHOWN", "1"),
];

/// The files that [`Etc::account_files`] extends, in its order.
pub const ACCOUNT_FILES: [&str; 3] = ["/etc/passwd", "/etc/group", "/etc/gitconfig"];

const SYSTEM_USERS: &str = "root:x:0:0:root:/root:/bin/false\nnobody:x:65534:65534::/:/bin/false\n";
const SYSTEM_GROUPS: &str = "root:x:0:\nnogroup:x:65534:\n";

/// A file's absolute path, and its content.
pub type EtcFile = (&'static str, String);

/// A user id and a group id. It is displayed as `uid:gid`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct User {
    /// The user id.
    pub uid: u32,
    /// The group id.
    pub gid: u32,
}

impl User {
    /// The ids that a sandbox has unless its backend needs others.
    pub const SANDBOX: Self = Self { uid: SANDBOX_ID, gid: SANDBOX_ID };
    /// The ids of root.
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
}

impl fmt::Display for User {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.uid, self.gid)
    }
}

/// What the generated files depend on.
#[derive(Debug, Clone, Copy)]
pub struct Etc<'a> {
    /// Whom commands run as.
    pub user: User,
    /// The file of further patterns for git to ignore.
    pub git_ignore: &'a str,
}

impl Default for Etc<'_> {
    fn default() -> Self {
        Self { user: User::SANDBOX, git_ignore: GIT_IGNORE }
    }
}

impl Etc<'_> {
    /// Adds the sandbox's user to what an image has in its [`ACCOUNT_FILES`].
    pub fn account_files(&self, [users, groups, git]: [&str; 3]) -> [EtcFile; 3] {
        // The sandbox's entry comes first, so that it names the id even if another user has that too.
        let users = format!("{USER}:x:{}:{USER}:{HOME}:/bin/sh\n{users}", self.user);
        // A group of the image's keeps its name.
        let mut groups = groups.trim_ascii().to_owned();
        if !groups.is_empty() {
            groups.push('\n');
        }
        groups += &format!("{USER}:x:{}:\n", self.user.gid);
        let [users_path, groups_path, git_path] = ACCOUNT_FILES;
        let git = format!("[include]\n\tpath = {GIT_SETTINGS}\n{git}");
        [(users_path, users), (groups_path, groups), (git_path, self.git_config() + &git)]
    }

    /// The [`ACCOUNT_FILES`] for a sandbox that has no image, or cannot read those of its image.
    pub fn own_account_files(&self) -> [EtcFile; 3] {
        self.account_files([SYSTEM_USERS, SYSTEM_GROUPS, ""])
    }

    /// The content of one of the account files, less what was added for the sandbox. All else stays byte for byte.
    pub fn without_own_lines(&self, path: &str, content: &[u8]) -> Vec<u8> {
        let [.., (git_path, git)] = self.account_files(["", "", ""]);
        let is_own = |line: &[u8]| {
            if path != git_path {
                return line.starts_with(format!("{USER}:").as_bytes());
            }
            // Whoever edits the file may add settings to our sections, so their headings stay.
            line.starts_with(b"\t") && git.split_inclusive('\n').any(|own| own.as_bytes() == line)
        };
        let content = content
            .strip_prefix(git.as_bytes())
            .filter(|rest| !rest.starts_with(b"\t"))
            .unwrap_or(content);
        content
            .split_inclusive(|&byte| byte == b'\n')
            .filter(|line| !is_own(line))
            .flatten()
            .copied()
            .collect()
    }

    /// git's configuration.
    pub fn git_config(&self) -> String {
        format!(
            "[safe]\n\tdirectory = *\n[core]\n\texcludesFile = {}\n\
             [user]\n\tname = cofferdam sandbox\n\temail = sandbox@cofferdam.invalid\n",
            self.git_ignore
        )
    }
}

/// The [`ROOTS_APT_SETTINGS`]. The gateway writes the file of trusted roots, if there is a gateway.
pub fn roots_apt_settings(has_gateway: bool) -> EtcFile {
    // With a single id, APT would notice that it has not really become its own user, and stop.
    let mut settings = "APT::Sandbox::User root;\n".to_owned();
    if has_gateway {
        settings += "Acquire::https::CAInfo \"/dev/shm/.cofferdam/ca.pem\";\n";
    }
    (ROOTS_APT_SETTINGS, settings)
}

/// `/etc/hostname`.
pub fn hostname() -> EtcFile {
    ("/etc/hostname", format!("{HOSTNAME}\n"))
}

/// `/etc/hosts`.
pub fn hosts() -> EtcFile {
    ("/etc/hosts", format!("127.0.0.1 localhost\n127.0.1.1 {HOSTNAME}\n::1 ip6-localhost\n"))
}

/// `/etc/resolv.conf`, which names the guest as the name server.
pub fn resolv_conf() -> EtcFile {
    ("/etc/resolv.conf", format!("nameserver {NAME_SERVER}\n"))
}

/// All the files on names, for a sandbox that has no image. Without a gateway, nothing answers DNS.
pub fn name_files(has_gateway: bool) -> Vec<EtcFile> {
    let sources = if has_gateway { "files dns" } else { "files" };
    let mut files = vec![
        hostname(),
        ("/etc/nsswitch.conf", format!("passwd: files\ngroup: files\nhosts: {sources}\n")),
        hosts(),
    ];
    if has_gateway {
        files.push(resolv_conf());
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sandboxs_user_names_its_id_and_the_images_entries_stay() {
        let etc = Etc { user: User { uid: 501, gid: 20 }, ..Etc::default() };
        let [users, groups, git] =
            etc.account_files(["app:x:501:20::/:\n", "staff:x:20:", "[own]"]);
        assert_eq!(users.1, "sandbox:x:501:20:sandbox:/home/sandbox:/bin/sh\napp:x:501:20::/:\n");
        assert_eq!(groups.1, "staff:x:20:\nsandbox:x:20:\n");
        assert!(git.1.ends_with(&format!("invalid\n[include]\n\tpath = {GIT_SETTINGS}\n[own]")));
        let restored = [users, groups, git].map(|(path, content)| {
            String::from_utf8(etc.without_own_lines(path, content.as_bytes())).unwrap()
        });
        assert_eq!(restored, ["app:x:501:20::/:\n", "staff:x:20:\n", "[own]"]);
        assert_eq!(etc.without_own_lines("/etc/passwd", b"sandbox:x\nren\xe9:x\n"), b"ren\xe9:x\n");
    }
}
