//! The user's file, the machine's, and named sandboxes from a program.

use cofferdam::config::{Config, Machine, Plan};
use cofferdam::named::NamedSandbox;
use cofferdam::storage::Store;
use cofferdam::{ByteSize, Command, Error, Sandbox};

use super::Place;

const FILE: &str = "home/.config/cofferdam/config.toml";

fn with_file(text: impl AsRef<[u8]>) -> Place {
    let place =
        Place::new("mkdir -p ~/.config/cofferdam ~/elsewhere ~/other; touch private public");
    std::fs::write(place.path(FILE), text).unwrap();
    place
}

#[test]
fn version_1_gives_defaults_that_a_project_and_then_a_flag_overrule() {
    let place = with_file(include_str!("../../../tests/it/samples/config-v1.toml"));
    place.sh("echo \"commands.deny = ['uname']\" > ~/.config/cofferdam/rules.toml").expect(0);
    let look = "-q -- sh -c 'echo $EDITOR $PASSED_ON; ls; uname 2>/dev/null || echo denied'";
    place.sh(&format!("PASSED_ON=mine cofferdam run {look}")).prints("nano mine\npublic\ndenied\n");
    place.sh(&format!("PASSED_ON= cofferdam run -e EDITOR=flag {look}")).shows("flag\n");
    place.sh(&format!("cd ~/other; cofferdam run {look}")).prints("vi\nLinux\n");
}

#[test]
fn a_mistake_names_its_file_and_its_line() {
    for (text, cause) in [
        ("version = 1\nmemroy = '1g'", "memroy"),
        ("\n[projects.'~/gone']\n", ""),
        ("\nmemory = 512", "unit"),
        ("\nversion = 2", "newer cofferdam"),
        ("[projects.'~/other']\ncolour = true", "colour"),
        ("[projects.'~/work']\nrepository = 'https://git.example.test/app'", "another origin"),
    ] {
        let ran = with_file(text).sh("cofferdam run -- true");
        match cause {
            "" => ran.expect(0),
            _ => ran.expect(125).says("config.toml:2").says(cause),
        };
    }
}

#[test]
fn a_file_that_a_sandbox_could_have_written_is_refused() {
    let place = Place::new("mkdir cofferdam; echo 'allow = [\"*\"]' > cofferdam/config.toml");
    place.sh("XDG_CONFIG_HOME=$PWD cofferdam run -- true").expect(125).says("inside the workspace");
}

#[tokio::test]
async fn no_setting_loosens_the_machines_ceiling_or_escapes_its_log() {
    let place =
        Place::new("echo \"commands.deny = ['uname']\nlimits.memory = '512MiB'\" > ../team.toml");
    std::fs::write(place.path("home/machine.toml"), "ceiling = 'team.toml'\naudit = 'team.log'")
        .unwrap();
    let mut config = Config::default();
    config.memory = Some(ByteSize::gib(2));
    config.ceiling = Some("coding".into());
    let mut plan = Plan::new(config);
    let free = plan.builder().unwrap().create().await.unwrap();
    assert!(free.exec(Command::new("uname")).await.unwrap().success());

    plan.machine = Machine::from_file(place.path("home/machine.toml")).unwrap();
    let held = plan.builder().unwrap().create().await.unwrap();
    assert_eq!(held.limits().memory(), ByteSize::mib(512));
    assert!(matches!(held.exec(Command::new("uname")).await, Err(Error::Denied(_))));
    held.destroy().await.unwrap();
    place.sh("cofferdam audit show --result denied ../team.log").shows("uname");
}

#[tokio::test]
async fn a_program_makes_and_serves_a_named_sandbox_that_the_command_reaches() {
    let place = Place::new("");
    let store = Store::open(place.path("home/.local/state/cofferdam")).unwrap();
    let mut config = Config::default();
    config.workspace = Some(place.path("home/work"));
    let named = NamedSandbox::create(&store, "dev", config, None).unwrap();
    let client = async {
        let sandbox = loop {
            match named.connect().await {
                Ok(sandbox) => break sandbox,
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
            }
        };
        assert_eq!(sandbox.limits().processes(), 4096);
        assert!(sandbox.exec(Command::shell("echo served > file")).await.unwrap().success());
        named.stop().await.unwrap();
    };
    let (served, ()) = tokio::join!(named.serve(&(), std::future::pending()), client);
    served.unwrap();
    place.sh("cofferdam start dev; cofferdam exec dev -- cat file").prints("served\n");
}

#[test]
fn version_2_of_a_named_sandbox_starts_as_it_was_made() {
    let place = Place::new(
        "mkdir -p ~/.local/state/cofferdam/sandboxes/dev; chmod -R go= ~/.local; touch private public",
    );
    let record = include_str!("../../../tests/it/samples/sandbox-v2.json");
    let record = record.replace("/project", place.path("home/work").to_str().unwrap());
    std::fs::write(place.path("home/.local/state/cofferdam/sandboxes/dev/sandbox.json"), record)
        .unwrap();
    place
        .sh("cofferdam start dev; cofferdam exec dev -- sh -c 'echo $GREETING; ls; nproc'")
        .prints("hello\npublic\n1\n");
}
