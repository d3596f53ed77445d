//! Each index has `good` and `bad`, and keeps its files on another host.

use cofferdam::Sandbox;

use crate::servers::{SECRET, Site, programs};
use crate::support::{assert_has, builder, fail, run};

async fn with_index(site: &Site, ecosystem: &str, index: &str) -> Box<dyn Sandbox> {
    site.prepare("echo unlisted > www/unlisted");
    let policy = format!(
        "extends = ['{ecosystem}']\n[packages.{ecosystem}]\nindex = '{index}'\ndeny = ['*bad']"
    );
    builder().policy(site.policy(&policy)).create().await.unwrap()
}

/// Nothing but downloads gets through, on either host.
async fn check_the_rest(sandbox: &dyn Sandbox, site: &Site, publish: &str) {
    let rest =
        ["https://files.site.test:PORT/unlisted", "https://index.site.test:PORT/unlisted", publish];
    for request in rest {
        assert_has(
            &fail(sandbox, &site.fill(&format!("curl -f {request}"))).await,
            "rule: network.default",
        );
    }
    assert!(
        site.log().lines().all(|line| line.starts_with("GET ")
            && !line.contains("bad")
            && !line.contains("unlisted")),
        "{}",
        site.log()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn pip_installs_from_a_mirror_whose_login_stays_outside() {
    let Some(site) = Site::start() else { return };
    let Some(_) = programs(["python3"]) else { return };
    site.prepare(
        r#"for name in good bad; do
            mkdir -p www/private/simple/$name $name-1.dist-info; echo "print('$name')" > $name.py; : > $name-1.dist-info/RECORD
            printf 'Metadata-Version: 2.1\nName: %s\nVersion: 1\n' $name > $name-1.dist-info/METADATA
            printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > $name-1.dist-info/WHEEL
            python3 -m zipfile -c www/$name-1-py3-none-any.whl $name.py $name-1.dist-info
            echo "<!DOCTYPE html><a href='https://files.site.test:PORT/$name-1-py3-none-any.whl#x=1'>1</a>" > www/private/simple/$name/index.html
        done"#,
    );
    let sandbox = with_index(
        &site,
        "pypi",
        &format!("https://x-access-token:{SECRET}@index.site.test:PORT/private/simple"),
    )
    .await;
    assert_eq!(
        run(&*sandbox, "python3 -m venv env; env/bin/pip -q install good; env/bin/python -m good")
            .await,
        "good\n"
    );
    assert_has(&fail(&*sandbox, "env/bin/pip install Bad").await, "packages.pypi.deny");
    assert!(!run(&*sandbox, "env; env/bin/pip config list").await.contains(SECRET));
    assert!(site.log().lines().all(|line| line.contains("Basic") == line.contains("/private/")));
    check_the_rest(
        &*sandbox,
        &site,
        "-F content=@/etc/hostname https://index.site.test:PORT/private/simple/good/",
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn npm_installs_and_cannot_publish() {
    let Some(site) = Site::start() else { return };
    let Some(_) = programs(["npm"]) else { return };
    site.prepare(
        r#"mkdir -p package www/npm/@acme; for name in good bad; do
            echo '{"name": "@acme/'$name'", "version": "1.0.0"}' > package/package.json; echo "console.log('$name')" > package/index.js
            tar czf www/$name.tgz package
            echo '{"name": "@acme/'$name'", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "@acme/'$name'", "version": "1.0.0",
                "dist": {"tarball": "https://files.site.test:PORT/'$name'.tgz"}}}}' > www/npm/@acme/$name
        done"#,
    );
    let sandbox = with_index(&site, "npm", "https://index.site.test:PORT/npm/").await;
    assert_eq!(
        run(&*sandbox, "npm init -y >&2; npm install @acme/good >&2; node -r @acme/good -e ''")
            .await,
        "good\n"
    );
    assert_has(&site.log(), "GET /npm/@acme%2fgood ");
    assert_eq!(
        run(&*sandbox, "echo $YARN_NPM_REGISTRY_SERVER $pnpm_config_registry").await,
        site.fill("https://index.site.test:PORT/npm https://index.site.test:PORT/npm/\n")
    );
    assert_has(&fail(&*sandbox, "npm install @acme/bad").await, "packages.npm.deny");
    let publish = site.fill("npm publish --//index.site.test:PORT/npm/:_authToken=own");
    assert_has(&fail(&*sandbox, &publish).await, "denied: PUT https://index.site.test");
    check_the_rest(&*sandbox, &site, "-X DELETE https://index.site.test:PORT/npm/@acme%2fgood")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cargo_builds_with_a_crate_from_a_mirror() {
    let Some(site) = Site::start() else { return };
    let Some(_) = programs(["cargo"]) else { return };
    site.prepare(
        r#"mkdir -p www/index/go/od www/dl/good/1.0.0 good-1.0.0/src
        echo '{"dl": "https://files.site.test:PORT/dl"}' > www/index/config.json; : > good-1.0.0/src/lib.rs
        printf '[package]\nname = "good"\nversion = "1.0.0"\n' > good-1.0.0/Cargo.toml; tar czf www/dl/good/1.0.0/download good-1.0.0
        sum=$(sha256sum < www/dl/good/1.0.0/download | cut -c-64)
        echo '{"name": "good", "vers": "1.0.0", "deps": [], "features": {}, "yanked": false, "cksum": "'$sum'"}' > www/index/go/od/good"#,
    );
    let sandbox = with_index(&site, "crates", "sparse+https://index.site.test:PORT/index/").await;
    run(&*sandbox, "cargo init -q --name user; echo 'good = \"1\"' >> Cargo.toml; cargo check -q")
        .await;
    assert_has(
        &fail(&*sandbox, "echo 'bad = \"1\"' >> Cargo.toml; cargo fetch").await,
        "packages.crates.deny",
    );
    let policy = "[packages.crates]\nindex = 'sparse+https://index.site.test:PORT/index/'";
    let next = builder().policy(site.policy(policy)).create().await.unwrap();
    // With a warm home, Cargo goes straight to the file, and never shows the gateway where files are.
    let home = tempfile::tempdir().unwrap();
    sandbox
        .copy_out("/home/sandbox/.cargo/registry/index", home.path().join("index"))
        .await
        .unwrap();
    next.copy_in(home.path(), "/home/sandbox/.cargo/registry").await.unwrap();
    run(&*next, "cargo init -q --name user; echo 'good = \"1\"' >> Cargo.toml; cargo check -q")
        .await;
    let direct = site.fill("curl -f https://files.site.test:PORT/dl/bad/1.0.0/download");
    assert_has(&fail(&*sandbox, &direct).await, "packages.crates.deny");
    check_the_rest(&*sandbox, &site, "-X PUT https://index.site.test:PORT/api/v1/crates/new").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn go_downloads_a_module_that_its_proxy_redirects_to() {
    let Some(site) = Site::start() else { return };
    let Some(_) = programs(["go", "python3"]) else { return };
    site.prepare(
        r#"at=www/example.test/good/@v; module=example.test/good@v1.0.0; mkdir -p $at $module
        echo '{"Version": "v1.0.0"}' > $at/v1.0.0.info; echo 'module example.test/good' | tee $at/v1.0.0.mod > $module/go.mod
        python3 -c "import zipfile; zipfile.ZipFile('$at/v1.0.0.zip', 'w').write('$module/go.mod')""#,
    );
    let sandbox = with_index(&site, "go", "https://index.site.test:PORT/moved").await;
    run(&*sandbox, "GOSUMDB=off go mod download example.test/good@v1.0.0").await;
    assert_has(&site.log(), "GET /example.test/good/@v/v1.0.0.zip HTTP/2.0 200");
    assert_has(
        &fail(&*sandbox, "GOSUMDB=off go mod download example.test/bad@v1.0.0").await,
        "packages.go.deny",
    );
    check_the_rest(
        &*sandbox,
        &site,
        "-T /etc/hostname https://index.site.test:PORT/moved/example.test/good/@v/v2.zip",
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn apt_downloads_a_package() {
    let Some(site) = Site::start() else { return };
    let Some(_) = programs(["apt-get", "dpkg-deb"]) else { return };
    site.prepare(
        r#"umask 022; mkdir -p www/debian/pool tree/DEBIAN; for name in good bad; do
            printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' $name > tree/DEBIAN/control
            file=pool/${name}_1_all.deb; dpkg-deb -b tree www/debian/$file; cat tree/DEBIAN/control >> www/debian/Packages
            (cd www/debian; printf 'Filename: %s\nSize: %s\nSHA256: %s\n\n' $file $(wc -c < $file) $(sha256sum < $file | cut -c-64) >> Packages)
        done"#,
    );
    let sandbox = with_index(&site, "debian", "https://index.site.test:PORT/debian").await;
    let apt = "apt-get -o Dir=/workspace -o Dir::State::status=/dev/null -o APT::System='Debian dpkg interface'";
    let sources = site.fill(
        "echo 'deb [trusted=yes] https://index.site.test:PORT/debian ./' > etc/apt/sources.list",
    );
    run(&*sandbox, &format!("mkdir -p etc/apt var/lib/apt/lists var/cache/apt; {sources}; {apt} update; {apt} download good; ls good_1_all.deb")).await;
    assert_has(&fail(&*sandbox, &format!("{apt} download bad")).await, "packages.debian.deny");
    check_the_rest(
        &*sandbox,
        &site,
        "-T /etc/hostname https://index.site.test:PORT/debian/pool/own_1_all.deb",
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_a_lock_file_names_and_the_json_beside_an_index_can_be_had() {
    let Some(site) = Site::start() else { return };
    site.prepare(
        r#"mkdir -p www/pypi/json; echo '{"urls": [{"url": "https://files.site.test:PORT/from-json"}]}' > www/pypi/json/json; touch www/from-json
        for name in pip good bad; do
            mkdir -p www/simple/$name; echo $name > www/$name-1-py3-none-any.whl
            echo "<a href='https://files.site.test:PORT/$name-1-py3-none-any.whl'>1</a>" > www/simple/$name/index.html
        done"#,
    );
    let sandbox = with_index(&site, "pypi", "https://index.site.test:PORT/simple").await;
    let get = |address: &str| site.fill(&format!("curl -fsS https://{address}"));
    assert_eq!(
        run(&*sandbox, &get("files.site.test:PORT/good-1-py3-none-any.whl")).await,
        "good\n"
    );
    assert_has(
        &fail(&*sandbox, &get("files.site.test:PORT/bad-1-py3-none-any.whl")).await,
        "packages.pypi.deny",
    );
    run(&*sandbox, &get("index.site.test:PORT/pypi/json/json")).await;
    run(&*sandbox, &get("files.site.test:PORT/from-json")).await;
    check_the_rest(&*sandbox, &site, "https://files.site.test:PORT/good-2-py3-none-any.whl").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_images_own_sources_say_which_archive_is_opened() {
    let Some(site) = Site::start() else { return };
    let Some(backend) = crate::images::fixtures::on_debian("debian.tar") else { return };
    site.prepare("mkdir -p www/own; echo listing > www/own/Packages; echo unlisted > www/unlisted");
    let sources = "rm -f /etc/apt/sources.list.d/*; echo 'deb https://index.site.test:PORT/own ./' > /etc/apt/sources.list";
    let policy = site.policy("extends = ['debian']\ncommands.deny = ['apt-get']");
    let sandbox = cofferdam::SandboxBuilder::new(backend.set_up(site.fill(sources)))
        .policy(policy)
        .create()
        .await
        .unwrap();
    assert_eq!(
        run(&*sandbox, &site.fill("curl -fsS https://index.site.test:PORT/own/Packages")).await,
        "listing\n"
    );
    assert_has(
        &fail(&*sandbox, &site.fill("curl -f https://index.site.test:PORT/unlisted")).await,
        "network.default",
    );
}
