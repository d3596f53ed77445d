//! `cofferdam image build`, and `--devcontainer`.

use crate::Place;
use crate::http::{Server, of_type};

/// A place with the image `small`, which has two users and a link to a directory.
fn with_base() -> Option<Place> {
    let place = crate::images::with_image()?;
    let script = r#"cd ~/root; mkdir -p etc usr/lib root home; mkdir -m 1777 tmp; ln -s usr/lib lib; chmod 700 root
        printf 'root:x:0:0::/root:/bin/sh\napp:x:501:20::/srv:/bin/sh\n' > etc/passwd; printf 'root:x:0:\nstaff:x:20:\n' > etc/group
        cofferdam image import ~/root small"#;
    place.sh(script).expect(0);
    Some(place)
}

fn write(place: &Place, name: &str, text: &str) {
    std::fs::write(place.path("home/work").join(name), text).unwrap();
}

const CONTEXT: &str = r"umask 022; mkdir -p src/deep src/empty cache/kept 'a b' packed/inner overlay/lib
    echo a > src/a.txt; echo b > src/deep/b.txt; echo o > src/deep/c.o; ln -s ../a.txt src/deep/link; chmod 750 src/deep
    echo x > cache/x; echo y > cache/kept/y; echo s > 'a b/s'; echo tool > tool; chmod 755 tool; echo l > overlay/lib/l
    echo p > packed/inner/p; ln packed/inner/p packed/q; tar -czf packed.tgz --owner 7 --group 8 -C packed inner q
    printf '**/*.o\r\ncache\r\n!cache/kept\r\n' > .dockerignore";

/// It has nothing that Docker's builder without BuildKit lacks.
const DOCKERFILE: &str = r#"ARG BASE
FROM $BASE AS Tools
ARG WORD=default
RUN mkdir /out && echo "$WORD $(id -u) $HOME $PWD" > /out/said && chown 501:20 /out/said && chmod 4755 /out/said

FROM $BASE AS unused

from ${BASE} as final
ARG BASE
ENV A="one two" B=$A C='$A' \
    # a comment
    D=${MISSING:-x}\ y
ENV OLD the $A form
LABEL "a b"=$A
WORKDIR /workspace
COPY . all
WORKDIR sub/../next
COPY src/*.txt absent* tool ./
COPY ["a b/s", "/opt/with space"]
COPY --chown=app:staff src /srv/
COPY --chown=7 tool /lib
COPY overlay/lib/ /lib/
COPY tool /tmp/tool
ADD packed.tgz /unpacked
COPY packed.tgz /copied/
COPY --from=tools /out /from
COPY --from=0 /out/said /said
RUN cp /tmp/tool /tmp/second && rm /bin/wget && rm -r /workspace/all/src/deep && \
    # a comment
    echo first:x:1000:1000::/home/first:/bin/sh >> /etc/passwd && mkdir /home/first && chown 1000 /home/first && \
    echo "$A|$B|$C|$D|$OLD|$PWD" > env
SHELL ["/bin/sh", "-ec"]
USER app:0
RUN echo "$(id -u) $(id -g) $HOME" > /tmp/who
USER first
RUN ["touch", "/home/first/own"]
EXPOSE 80 53/UDP
VOLUME /data
STOPSIGNAL SIGINT
HEALTHCHECK --interval=5s --retries=2 CMD true
ENTRYPOINT ["env"]
CMD echo $A
"#;

#[test]
fn the_image_has_the_files_owners_and_settings_that_dockers_has() {
    let (Some(place), Some(_)) = (with_base(), crate::backends::with_docker("")) else { return };
    place.sh(CONTEXT).expect(0);
    write(&place, "Dockerfile", DOCKERFILE);
    let name = format!("cofferdam-test:built-{}", std::process::id());
    let script = format!(
        r#"trap 'docker rmi {name}-base {name}-theirs {name}-ours > /dev/null' EXIT
        cofferdam image import ~/root {name}-base; cofferdam image export {name}-base ~/base.tar; docker load -qi ~/base.tar
        options="--build-arg BASE={name}-base --build-arg WORD=given"
        docker build -q --force-rm --network none $options -t {name}-theirs .
        cofferdam image build $options . {name}-ours; cofferdam image export {name}-ours ~/ours.tar; docker load -qi ~/ours.tar
        for side in theirs ours; do
            docker run --rm --network none --user 0 --entrypoint sh {name}-$side -c 'cd /; all=$(ls | grep -vxE "dev|proc|sys")
                find $all ! -path "etc/host*" ! -path etc/resolv.conf ! -path etc/mtab | sort | while read -r path; do
                    stat -c "%A %u:%g %N" "$path"; [ -L "$path" ] || [ ! -f "$path" ] || md5sum "$path"
                done' > ~/$side
            docker inspect {name}-$side -f '{{{{with .Config}}}}{{{{json .Env}}}} {{{{json .Cmd}}}} {{{{json .Entrypoint}}}} {{{{.User}}}} {{{{.WorkingDir}}}}
                {{{{json .Labels}}}} {{{{json .ExposedPorts}}}} {{{{json .Volumes}}}} {{{{.StopSignal}}}} {{{{json .Healthcheck}}}}{{{{end}}}}' >> ~/$side
        done
        grep -c . ~/ours; diff ~/theirs ~/ours >&2"#
    );
    let compared = place.sh(&script).expect(0).stdout;
    assert!(compared.lines().last().unwrap().parse::<u32>().unwrap() > 300, "{compared}");
}

#[test]
fn here_documents_and_modes_work_and_only_needed_stages_are_built() {
    let Some(place) = with_base() else { return };
    let text = "\u{feff}FROM small AS broken\nRUN false\nFROM scratch AS data\nARG N=1\n\
        COPY <<one <<'two' /d/\n$N\none\n$N\ntwo\n\
        FROM small\nCOPY --from=data --chmod=755 /d /d\nRUN <<E\necho a > /a\necho b >> /a\nE\n\
        RUN cat <<-E >> /a\n\tc\n\tE\nRUN <<E\n#!/bin/awk -f\nBEGIN { print \"d\" >> \"/a\" }\nE\n";
    write(&place, "Dockerfile", &text.replace('\n', "\r\n"));
    place.sh("cofferdam image build --build-arg OTHER=1 . built").expect(0).says("is called OTHER");
    let look = "cofferdam run -q --image built -- sh -c 'cat /d/one /d/two /a; stat -c %a /d/one'";
    place.sh(look).prints("1\n$N\na\nb\nc\nd\n755\n");
    place
        .sh("cofferdam image build --target broken . built")
        .expect(125)
        .says("line 2: it ended with exit code 1");
    place.sh(look).shows("755");
}

#[test]
fn a_step_is_made_again_only_when_something_before_it_has_changed() {
    let Some(place) = with_base() else { return };
    let text = "FROM small\nRUN echo 1\nCOPY a /\nARG N\nRUN cat /a > /b\nCOPY c /";
    write(&place, "Dockerfile", text);
    let made_after = |change: &str, options: &str| {
        let said = place
            .sh(&format!("{change}; cofferdam image build {options} . built"))
            .expect(0)
            .stderr;
        let made =
            said.lines().filter_map(|line| line.strip_prefix("cofferdam: line ")?.split_once(": "));
        made.filter_map(|(line, _)| line.parse().ok()).skip(1).collect::<Vec<u32>>()
    };
    assert_eq!(made_after("echo 1 | tee a c", ""), [2, 3, 5, 6]);
    assert_eq!(made_after("touch -d 2001-01-01 a other", ""), [0; 0]);
    assert_eq!(made_after("chmod +x c", ""), [6]);
    assert_eq!(made_after(":", "--build-arg N=1"), [5, 6]);
    assert_eq!(made_after("echo 2 > a; touch -d 2001-01-01 a", ""), [3, 5, 6]);
    assert_eq!(made_after(":", "--no-cache").first(), Some(&2));
    place
        .sh("cofferdam image ls | cut -d' ' -f1 | xargs")
        .prints("NAME build-cache built:latest small:latest\n");
    place
        .sh("cofferdam image rm build-cache; cofferdam run -q --image built -- cat /b")
        .prints("2\n");
    assert_eq!(
        made_after("touch ~/root/new; cofferdam image import ~/root small", ""),
        [2, 3, 5, 6]
    );
}

#[test]
fn no_hidden_file_enters_an_image() {
    let Some(place) = with_base() else { return };
    let secrets = "git init -q; git config remote.origin.url https://me:hushed@git.example.test/a; mkdir d
        echo DATABASE_URL=postgres://me:hushed-8Kq2vX7p@db.internal/a > .env; echo hushed > d/notes; ln -s .env link; ln -s ~/outside d/out; echo hushed > ~/outside";
    place.sh(secrets).expect(0);
    write(&place, "Dockerfile", "FROM small\nCOPY . /app\nCOPY .e* d /more/");
    let search = "cofferdam run -q --image built -- sh -c 'find /app /more -type f | xargs grep -l hushed | sort | xargs'";
    place.sh("cofferdam image build --hide notes . built").expect(0).says("hidden or secret: .env");
    place.sh(search).prints("\n");
    place
        .sh(&format!("cofferdam image build --reveal .env . built >&2; {search}"))
        .prints("/app/.env /app/d/notes /more/.env /more/notes\n");

    place.sh("git add -f .env; git commit -qm secret; git rm -q --cached .env; cofferdam image build . built").expect(0);
    place
        .sh("cofferdam run -q --hide .git --image built -- ls -A /app")
        .prints("Dockerfile\nd\nlink\n");
    for (source, cause) in [
        (".env", "--reveal"),
        ("link", "--reveal"),
        ("d/out", "missing"),
        ("../outside", "missing"),
    ] {
        write(&place, "Dockerfile", &format!("FROM small\nCOPY {source} /a"));
        place.sh("cofferdam image build . built").expect(125).says("line 2").says(cause);
    }
}

#[test]
fn a_build_has_the_policys_network_and_images_and_is_recorded() {
    let Some(place) = with_base() else { return };
    let server = Server::start(|_| of_type("text/plain", "served"));
    let address = format!("127.0.0.1:{}", server.port);
    let build = "OWN=hushed cofferdam image build . built";
    write(
        &place,
        "Dockerfile",
        &format!("FROM small\nRUN env > /env && wget -O /a http://{address}/"),
    );
    place.sh(build).expect(125).says("line 2").says("only the policy's network");
    assert_eq!(server.requests().len(), 0);
    place.sh(&format!("{build} --allow {address} --audit ~/log")).expect(0);
    place
        .sh("cofferdam run -q --image built -- sh -c 'cat /a; ! grep hushed /env'")
        .expect(0)
        .prints("served");
    place
        .sh(&format!(
            "cofferdam audit verify ~/log; grep -q wget ~/log; grep -q '\"{address}' ~/log"
        ))
        .expect(0);
    let denying = "printf 'images.deny = [\"small\"]' > ~/policy.toml";
    place.sh(&format!("{denying}; {build} --policy ~/policy.toml")).expect(126).says("small");
}

#[test]
fn what_cannot_be_built_is_an_error_that_names_its_line() {
    let Some(place) = with_base() else { return };
    place
        .sh("touch a .wh.b; tar -Pcf climbs.tar ../work/a; printf '\\3757zXZ\\0' > x.xz")
        .expect(0);
    for (text, cause) in [
        ("FROM ./root", "line 1: \"./root\" is no name"),
        ("FROM absent", "line 1: there is no image named absent"),
        ("FROM --platform=linux/s390x small", "line 1: this host builds for"),
        ("FROM small\nADD https://files.example.test/a /", "line 2: only local files"),
        ("FROM small\nADD x.xz /", "line 2: x.xz: ADD unpacks neither xz"),
        ("FROM small\nADD climbs.tar /", "line 2: climbs.tar: ../work/a leads out"),
        ("FROM small\nCOPY . /", "line 2: in an image, the name .wh.b"),
        ("FROM small\nCOPY none* /", "line 2: no file matches"),
        ("FROM small\nCOPY a /bin/busybox/a", "line 2: /bin/busybox is no directory"),
        (
            "FROM small\nCOPY --from=late a /\nFROM small AS late\nCOPY --from=0 a /",
            "line 2: the stage late",
        ),
        ("FROM small\nUSER nobody\nRUN true", "line 3: the image has no user named nobody"),
        (
            "FROM small\nRUN printf '\\033]52;c;eA==\\007'; exit 3",
            "line 2: it ended with exit code 3",
        ),
    ] {
        write(&place, "Dockerfile", text);
        place
            .sh("cofferdam image build --pull never . built")
            .expect(125)
            .says(cause)
            .never_says("\x1b");
    }
    place.sh("cofferdam image build --volume a:/a . built").expect(125).says("--volume");
    place.sh("cofferdam image ls | grep -c built").prints("0\n");
}

#[test]
fn a_devcontainer_gives_its_image_and_runs_nothing_on_the_host() {
    let Some(place) = with_base() else { return };
    place.sh("mkdir .devcontainer; echo copied > a").expect(0);
    write(
        &place,
        ".devcontainer/Dockerfile",
        "FROM small\nARG WORD\nCOPY a /\nRUN echo $WORD >> /a",
    );
    let build =
        r#""build": { "dockerfile": "Dockerfile", "context": "..", "args": { "WORD": "given" } }"#;
    let text = format!("// A comment.\n{{ {build}, \"initializeCommand\": \"touch ran\", }}");
    write(&place, ".devcontainer/devcontainer.json", &text);
    place
        .sh("cofferdam run --devcontainer -- cat /a")
        .prints("copied\ngiven\n")
        .says("and not initializeCommand");
    place.sh("cofferdam create box --devcontainer --root; cofferdam exec box -- sudo cat /a; test ! -e ran").expect(0).shows("given");

    write(&place, ".devcontainer/devcontainer.json", r#"{ "image": "small" }"#);
    place.sh("cofferdam run --devcontainer -- grep -c app /etc/passwd").prints("1\n");
    place
        .sh("rm -r .devcontainer; cofferdam run --devcontainer -- true")
        .expect(125)
        .says("has no .devcontainer");
}
