//! The names of images, and all the spellings by which a policy may know one.

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result};
use oci_spec::distribution::Reference;

const LONGEST_NAME: usize = 512;

/// Reads a name such as `debian:12`, and fills in the default registry and tag. The first call takes
/// longer than the start of a sandbox, because a large pattern is compiled for it.
pub fn parse(name: &str) -> Result<Reference> {
    let name = name.trim();
    // A host's name has no case, so a rule on a registry must hold however that is written.
    let normal = match name.split_once('/') {
        Some((host, rest)) if host.contains(['.', ':']) => {
            format!("{}/{rest}", host.to_lowercase())
        }
        _ => name.into(),
    };
    let parsed = (name.len() <= LONGEST_NAME).then(|| normal.parse().ok()).flatten();
    parsed.ok_or_else(|| {
        Error::invalid("image", format!("\"{name:.100}\" is no name like debian:12"))
    })
}

/// Whether a backend takes this for the path of an image. A project may well have a directory that is called
/// `node` or `python`, so a bare word is a name.
pub fn is_path(named: &std::path::Path) -> bool {
    let text = named.to_string_lossy();
    let endings = [".tar", ".tgz", ".tar.gz", ".tar.zst"];
    let is_archive = endings.iter().any(|ending| text.ends_with(ending));
    text.starts_with(['/', '.']) || is_archive || (text.contains('/') && named.exists())
}

/// The repository as people write it, without the default registry and namespace.
pub(crate) fn short_repository(reference: &Reference) -> String {
    let whole = format!("{}/{}", reference.registry(), reference.repository());
    let last = reference.repository().rsplit('/').next().unwrap_or_default();
    let means_the_same = |short: &&str| {
        short
            .parse()
            .is_ok_and(|it: Reference| format!("{}/{}", it.registry(), it.repository()) == whole)
    };
    [last, reference.repository()]
        .into_iter()
        .find(means_the_same)
        .map_or(whole.clone(), Into::into)
}

/// The one spelling under which the store keeps an image.
#[cfg(feature = "store")]
pub(crate) fn usual_spelling(reference: &Reference) -> String {
    let repository = short_repository(reference);
    match reference.digest() {
        Some(digest) => format!("{repository}@{digest}"),
        None => format!("{repository}:{}", reference.tag().unwrap_or_default()),
    }
}

/// `digests` are those that the name has turned out to stand for. A tag beside a digest is not used
/// to find the image, so no rule may go by it.
pub fn spellings(reference: &Reference, digests: &[String]) -> Vec<String> {
    let whole = format!("{}/{}", reference.registry(), reference.repository());
    let digests: Vec<&str> =
        reference.digest().into_iter().chain(digests.iter().map(|it| &**it)).collect();
    let tag = reference.tag().filter(|_| reference.digest().is_none());
    let mut all = vec![reference.registry().to_owned()];
    all.extend(digests.iter().map(|digest| digest.to_string()));
    // A repository of the default registry must not pass for a registry that has the same name.
    let looks_like_a_host =
        |short: &String| !short.contains('/') && (short.contains('.') || short == "localhost");
    let short = Some(short_repository(reference)).filter(|short| !looks_like_a_host(short));
    for repository in short.into_iter().chain([whole]) {
        all.extend(tag.map(|tag| format!("{repository}:{tag}")));
        all.extend(digests.iter().map(|digest| format!("{repository}@{digest}")));
        all.push(repository);
    }
    all.sort_unstable();
    all.dedup();
    all
}

/// Puts the image of this name to the policy, for a backend whose engine finds it. A name that only
/// the engine understands, such as an id, has no other spelling.
pub async fn admit(spec: &Spec, name: &str) -> Result<()> {
    spec.admit_image(name, spellings_for(spec, name, &[])).await
}

/// Refuses that image after all, if the policy denies one of the digests that it has turned out to have.
pub async fn recheck(spec: &Spec, name: &str, digests: &[String]) -> Result<()> {
    spec.recheck_image(name, spellings_for(spec, name, digests)).await
}

fn spellings_for(spec: &Spec, name: &str, digests: &[String]) -> Vec<String> {
    // Parsing is slow the first time, and only a policy reads the spellings.
    if !spec.gate().has_policy() {
        return Vec::new();
    }
    match parse(name) {
        Ok(reference) => spellings(&reference, digests),
        Err(_) => [&[name.to_owned()], digests].concat(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_name_has_the_same_spellings_however_it_is_written(repository in "[a-z]{2,6}(/[a-z]{2,6})?", tag in "[a-z0-9]{1,4}") {
            let short = parse(&format!("{repository}:{tag}")).unwrap();
            let all = spellings(&short, &[]);
            prop_assert_eq!(&all, &spellings(&parse(&short.whole()).unwrap(), &[]));
            let tagged = format!("{repository}:{tag}");
            prop_assert!(all.contains(&repository) && all.contains(&tagged));

            let elsewhere = spellings(&parse(&format!("R.test:5000/{tagged}")).unwrap(), &[]);
            prop_assert!(elsewhere.iter().all(|spelling| spelling.starts_with("r.test:5000")));
            let pinned = spellings(&parse(&format!("{tagged}@sha256:{:064}", 0)).unwrap(), &[]);
            prop_assert!(!pinned.contains(&tagged));
            let posing = format!("{tag}.test");
            prop_assert!(!spellings(&parse(&posing).unwrap(), &[]).contains(&posing));
        }
    }
}
