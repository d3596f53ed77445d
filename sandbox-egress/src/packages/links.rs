//! The downloads that a page of an index points to. Only fields that the index itself writes count:
//! a publisher's own text could name any host.

use std::collections::HashMap;

use cofferdam_runtime::network::Ecosystem;
use encoding_rs::UTF_8;
use html5gum::{Token, Tokenizer};
use serde::Deserialize;

/// The few fields of PEP 691, the JSON beside it, an npm packument or version, and Cargo's `config.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Simple {
    #[serde(alias = "urls")]
    files: Vec<File>,
}

#[derive(Deserialize)]
struct File {
    url: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Packument {
    versions: HashMap<String, Version>,
    dist: Dist,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Version {
    dist: Dist,
}

#[derive(Default, Deserialize)]
struct Dist {
    tarball: Option<String>,
}

#[derive(Default, Deserialize)]
struct CargoConfig {
    dl: Option<String>,
}

fn json<T: Default + for<'a> Deserialize<'a>>(page: &[u8]) -> T {
    serde_json::from_str(&UTF_8.decode(page).0).unwrap_or_default()
}

pub(super) fn find(ecosystem: Ecosystem, page: &[u8]) -> Vec<String> {
    match ecosystem {
        Ecosystem::Pypi if page.trim_ascii_start().starts_with(b"{") => {
            json::<Simple>(page).files.into_iter().map(|file| file.url).collect()
        }
        Ecosystem::Pypi => anchors(page),
        Ecosystem::Npm => {
            let Packument { versions, dist } = json(page);
            versions
                .into_values()
                .map(|version| version.dist)
                .chain([dist])
                .filter_map(|dist| dist.tarball)
                .collect()
        }
        Ecosystem::Crates => json::<CargoConfig>(page).dl.into_iter().collect::<Vec<_>>(),
        _ => Vec::new(),
    }
}

/// The `href` of each `<a>`.
fn anchors(page: &[u8]) -> Vec<String> {
    let href = |token| match token {
        Token::StartTag(tag) if tag.name == b"a" => {
            Some(String::from_utf8_lossy(tag.attributes.get(&b"href"[..])?).into())
        }
        _ => None,
    };
    Tokenizer::new(page).flatten().filter_map(href).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_indexs_own_links_are_found_and_a_publishers_are_not() {
        let html = r#"<A data-yanked=" href='own.test' " data-x='>=3' HREF="one?a&amp;b">x href="own.test"</A><a href=two>"#;
        assert_eq!(find(Ecosystem::Pypi, html.as_bytes()), ["one?a&b", "two"]);
        assert_eq!(
            find(Ecosystem::Pypi, br#"{"files": [{"url": "one"}], "url": "own.test"}"#),
            ["one"]
        );
        let npm = br#"{"versions": {"1": {"dist": {"tarball": "one"}, "extra": {"dist": {"tarball": "own.test"}}}}}"#;
        assert_eq!(find(Ecosystem::Npm, npm), ["one"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 3000, ..ProptestConfig::default() })]

        #[test]
        fn any_link_found_is_in_the_page(page in r#"(<a |href|=|"|'|>|é| ){0,12}"#) {
            prop_assert!(anchors(page.as_bytes()).iter().all(|link| page.contains(link)));
        }
    }
}
