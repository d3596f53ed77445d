//! Which paths each kind of index has. No I/O.

use cofferdam_runtime::network::{Ecosystem, Package};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Download {
    pub(super) ecosystem: Ecosystem,
    pub(super) package: Option<Package>,
    /// Whether it names further downloads.
    pub(crate) is_listing: bool,
}

fn download(ecosystem: Ecosystem, name: Option<&str>, is_listing: bool) -> Option<Download> {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '@')
            && name.bytes().all(|byte| byte.is_ascii_graphic())
    };
    name.is_none_or(is_name).then(|| Download {
        ecosystem,
        package: name.map(|name| Package::new(ecosystem, name)),
        is_listing,
    })
}

/// What a decoded path beneath an index's address is.
pub(super) fn read(ecosystem: Ecosystem, path: &str) -> Option<Download> {
    let names: Vec<_> = path.trim_end_matches('/').split('/').collect();
    let of = |name: &str, is_listing| download(ecosystem, Some(name), is_listing);
    let general = || download(ecosystem, None, false);
    match (ecosystem, &names[..]) {
        (Ecosystem::Pypi, [""]) => general(),
        (Ecosystem::Pypi, [name]) if path.ends_with('/') || !is_python_file(name) => of(name, true),
        (Ecosystem::Npm, _) => {
            let (name, rest) = names.split_at_checked(if path.starts_with('@') { 2 } else { 1 })?;
            match rest {
                [] | [_] => of(&name.join("/"), true),
                ["-", ..] => of(&name.join("/"), false),
                _ => None,
            }
        }
        (Ecosystem::Crates, ["config.json"]) => download(ecosystem, None, true),
        (Ecosystem::Crates, [shelf @ .., name]) if shelf.join("/") == crate_prefix(name) => {
            of(name, false)
        }
        (Ecosystem::Go, ["sumdb" | "tile" | "lookup" | "latest", ..]) => general(),
        (Ecosystem::Go, _) => of(&path.split_once("/@")?.0.replace('!', ""), false),
        (Ecosystem::Debian, [first, .., file]) if *first == "dists" && !file.ends_with("deb") => {
            general()
        }
        (Ecosystem::Debian, [.., file]) => {
            file.split_once('_').map_or_else(general, |(name, _)| of(name, false))
        }
        _ => None,
    }
}

/// What a path beside a Python index is. Poetry reads the JSON there.
pub(super) fn read_python_api(path: &str) -> Option<Download> {
    match path.trim_end_matches('/').split('/').collect::<Vec<_>>()[..] {
        ["pypi", name, "json"] | ["pypi", name, _, "json"] => {
            download(Ecosystem::Pypi, Some(name), true)
        }
        _ => None,
    }
}

/// The name of a wheel or of an archive of sources starts with its project, and goes on with a version.
pub(super) fn python_project_of(file: &str) -> Option<Package> {
    let (project, _) =
        if file.contains(".whl") { file.split_once('-')? } else { file.rsplit_once('-')? };
    let is_name =
        project.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    (is_python_file(file) && is_name).then(|| Package::new(Ecosystem::Pypi, project))
}

fn is_python_file(name: &str) -> bool {
    [".whl", ".tar.gz", ".zip", ".metadata"].iter().any(|end| name.ends_with(end))
}

/// The directories that Cargo files a name under.
fn crate_prefix(name: &str) -> String {
    match name.len() {
        length @ ..3 => length.to_string(),
        3 => format!("3/{name:.1}"),
        _ => format!("{name:.2}/{:.2}", name.get(2..).unwrap_or_default()),
    }
}

/// Finds the crate for which the `dl` of a Cargo index expands to this path.
pub(super) fn read_crate_file(template: &str, path: &str) -> Option<Download> {
    let template = if template.contains('{') {
        template.to_owned()
    } else {
        format!("{}/{{crate}}/{{version}}/download", template.trim_end_matches('/'))
    };
    let expands = |name: &&str| {
        let prefix = crate_prefix(name);
        let pattern = template
            .replace("{crate}", name)
            .replace("{prefix}", &prefix)
            .replace("{lowerprefix}", &prefix.to_lowercase());
        fits(&pattern.replace("{sha256-checksum}", "{version}"), path)
    };
    let starts = path.split('/').flat_map(|name| {
        name.match_indices(['-', '.', '_']).map(|(at, _)| &name[..at]).chain([name])
    });
    // `base-64-1.0.0.crate` could be read in two ways, and the longer name is the right one.
    let name = starts
        .filter(|name| name.len() <= 64 && !name.contains('.'))
        .take(256)
        .filter(expands)
        .max_by_key(|name| name.len());
    download(Ecosystem::Crates, Some(name?), false)
}

/// A version or a checksum is a run of characters without a slash.
fn fits(pattern: &str, path: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once("{version}") else { return pattern == path };
    let Some(rest) = path.strip_prefix(start) else { return false };
    (1..=rest.find('/').unwrap_or(rest.len()).min(128))
        .any(|length| rest.get(length..).is_some_and(|rest| fits(pattern, rest)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn name(download: Option<Download>) -> Option<String> {
        download.map(|download| {
            download.package.map(|package| package.as_str().to_owned()).unwrap_or_default()
        })
    }

    #[test]
    fn a_path_names_its_package_in_one_spelling() {
        use Ecosystem::*;
        for (ecosystem, path, expected) in [
            (Pypi, "Zope.Interface/", Some("zope-interface")),
            (Pypi, "a/a-1.whl", None),
            (Npm, "@acme/web", Some("@acme/web")),
            (Npm, "left-pad/-/left-pad-1.0.0.tgz", Some("left-pad")),
            (Npm, "-/whoami", None),
            (Crates, "se/rd/serde_json", Some("serde-json")),
            (Crates, "3/s/syn", Some("syn")),
            (Crates, "api/v1/me", None),
            (Go, "example.test/!acme/mod/@v/v1.0.0.zip", Some("example.test/acme/mod")),
            (Go, "sumdb/x/supported", Some("")),
            (Debian, "pool/main/c/curl/libcurl4_7.88_amd64.deb", Some("libcurl4")),
            (Debian, "dists/stable/main/i18n/Translation-pt_BR", Some("")),
        ] {
            assert_eq!(name(read(ecosystem, path)).as_deref(), expected, "{path}");
        }
        for (template, path, expected) in [
            ("/crates", "/crates/syn/2.0.0/download", Some("syn")),
            (
                "/{prefix}/{crate}-{version}.crate",
                "/ba/se/base-64-1.0.0-rc.1.crate",
                Some("base-64"),
            ),
            ("/crates", "/crates/new", None),
        ] {
            assert_eq!(name(read_crate_file(template, path)).as_deref(), expected, "{path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 3000, ..ProptestConfig::default() })]

        #[test]
        fn any_path_gives_a_printable_name_or_none(path in "(/|@|-|_|é|ab|3|@v|dists| ){0,9}") {
            let all = Ecosystem::all().map(|ecosystem| read(ecosystem, &path)).chain([read_crate_file("{crate}-{version}", &path)]);
            prop_assert!(all.filter_map(name).all(|name| name.bytes().all(|byte| byte.is_ascii_graphic())));
        }
    }
}
