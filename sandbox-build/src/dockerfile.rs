//! Reads a Dockerfile into stages, and refuses all that cannot be built. Variables are not expanded yet.

use std::path::{Path, PathBuf};

use cofferdam_runtime::{Error, Result};
use parse_dockerfile::{
    Command, Flag, HealthcheckArguments, Instruction, JsonOrStringArray, RunInstruction,
    UnescapedString,
};

use crate::{text, words};

const MOST_INSTRUCTIONS: usize = 1000;

#[derive(Debug)]
pub(crate) struct Dockerfile {
    path: PathBuf,
    pub(crate) escape: char,
    /// The `ARG`s before the first `FROM`.
    pub(crate) preamble: Vec<Step>,
    /// The first step of each is its `FROM`.
    pub(crate) stages: Vec<Vec<Step>>,
}

#[derive(Debug)]
pub(crate) struct Step {
    pub(crate) line: usize,
    /// Its first line.
    pub(crate) text: String,
    pub(crate) kind: Kind,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Kind {
    From {
        image: String,
        name: Option<String>,
        platform: Option<String>,
    },
    Arg(String),
    Env(String),
    Label(String),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Run(Program),
    Copy(Copy),
    Cmd(Program),
    Entrypoint(Program),
    Expose(Vec<String>),
    Volume(Vec<String>),
    StopSignal(String),
    Healthcheck(Vec<(String, String)>, Option<Program>),
    /// It changes nothing that an image keeps.
    Remark,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Program {
    Words(Vec<String>),
    /// A script for the stage's `SHELL`.
    Shell(String),
    /// A script that begins with `#!`.
    Script(String),
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Copy {
    pub(crate) sources: Vec<Source>,
    pub(crate) destination: String,
    pub(crate) from: Option<String>,
    pub(crate) owner: Option<String>,
    pub(crate) mode: Option<String>,
    /// `ADD` unpacks archives.
    pub(crate) unpacks: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Source {
    Path(String),
    Document { name: String, content: String, expands: bool },
}

pub(crate) fn read(path: &Path) -> Result<Dockerfile> {
    parse(path, &text::read(path)?)
}

impl Dockerfile {
    pub(crate) fn error(&self, line: usize, reason: impl std::fmt::Display) -> Error {
        Error::invalid("Dockerfile", format!("{}, line {line}: {reason}", self.path.display()))
    }

    fn push(&mut self, step: Step) -> Result<()> {
        if self.preamble.len() + self.stages.iter().map(Vec::len).sum::<usize>()
            == MOST_INSTRUCTIONS
        {
            return Err(self.error(step.line, "there are more than 1,000 instructions"));
        }
        if matches!(step.kind, Kind::From { .. }) {
            self.stages.push(Vec::new());
        }
        self.stages.last_mut().unwrap_or(&mut self.preamble).push(step);
        Ok(())
    }
}

fn parse(path: &Path, text: &str) -> Result<Dockerfile> {
    let escape = escape_of(text);
    let mut dockerfile =
        Dockerfile { path: path.into(), escape, preamble: Vec::new(), stages: Vec::new() };
    // The parser knows the here-document of a RUN only as its first word. So those are read here, and the parser
    // then starts again behind them, on a text whose earlier lines are empty.
    let mut text = text.to_owned();
    while let Some(end) = parse_until_documents(&mut dockerfile, &text)? {
        let padding = "\n".repeat(text[..end].matches('\n').count().saturating_sub(1));
        text = format!("#escape={escape}\nFROM resumed{padding}{}", &text[end..]);
    }
    Ok(dockerfile)
}

fn escape_of(text: &str) -> char {
    let directives: Vec<_> = text.lines().take_while(|line| line.starts_with('#')).collect();
    let alone = format!("{}\nFROM scratch", directives.join("\n"));
    // A mistake in them is reported when the whole text is read.
    let parsed = parse_dockerfile::parse(&alone).ok();
    parsed.and_then(|it| it.parser_directives.escape).map_or('\\', |it| it.value.value)
}

/// Returns where the here-documents of a `RUN` end, or `None` at the end of the text.
fn parse_until_documents(dockerfile: &mut Dockerfile, text: &str) -> Result<Option<usize>> {
    let refuse = |dockerfile: &Dockerfile, error: parse_dockerfile::Error| {
        let message = error.to_string();
        let reason = message.split(" at line ").next().unwrap_or_default();
        dockerfile.error(error.line().max(1), reason)
    };
    let instructions = parse_dockerfile::parse_iter(text).map_err(|it| refuse(dockerfile, it))?;
    let is_resumed = !dockerfile.stages.is_empty();
    for instruction in instructions.skip(is_resumed.into()) {
        let instruction = instruction.map_err(|error| refuse(dockerfile, error))?;
        let start = start_of(&instruction);
        let line = text[..start].matches('\n').count() + 1;
        let mut reader = Reader { text, escape: dockerfile.escape, documents_end: None };
        let kind = reader.convert(instruction).map_err(|reason| dockerfile.error(line, reason))?;
        let first_line = text[start..].lines().next().unwrap_or_default();
        dockerfile.push(Step { line, text: first_line.trim_end().into(), kind })?;
        if reader.documents_end.is_some() {
            return Ok(reader.documents_end);
        }
    }
    Ok(None)
}

fn start_of(instruction: &Instruction<'_>) -> usize {
    let keyword = match instruction {
        Instruction::Add(it) => &it.add,
        Instruction::Arg(it) => &it.arg,
        Instruction::Cmd(it) => &it.cmd,
        Instruction::Copy(it) => &it.copy,
        Instruction::Entrypoint(it) => &it.entrypoint,
        Instruction::Env(it) => &it.env,
        Instruction::Expose(it) => &it.expose,
        Instruction::From(it) => &it.from,
        Instruction::Healthcheck(it) => &it.healthcheck,
        Instruction::Label(it) => &it.label,
        Instruction::Maintainer(it) => &it.maintainer,
        Instruction::Onbuild(it) => &it.onbuild,
        Instruction::Run(it) => &it.run,
        Instruction::Shell(it) => &it.shell,
        Instruction::Stopsignal(it) => &it.stopsignal,
        Instruction::User(it) => &it.user,
        Instruction::Volume(it) => &it.volume,
        Instruction::Workdir(it) => &it.workdir,
        _ => return 0,
    };
    keyword.span.start
}

fn owned(words: &[UnescapedString<'_>]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

fn pair_of(flag: &Flag<'_>) -> (String, String) {
    let value = flag.value.as_ref().map(|value| value.value.to_string());
    (flag.name.value.to_string(), value.unwrap_or_default())
}

struct Reader<'a> {
    text: &'a str,
    escape: char,
    documents_end: Option<usize>,
}

impl Reader<'_> {
    fn convert(&mut self, instruction: Instruction<'_>) -> Result<Kind, String> {
        Ok(match instruction {
            Instruction::From(from) => {
                let mut platform = None;
                for (name, value) in from.options.iter().map(pair_of) {
                    if name != "platform" {
                        return Err(format!("FROM --{name} is not supported"));
                    }
                    platform = Some(value);
                }
                let name = from.as_.map(|(_, name)| name.value.to_lowercase());
                Kind::From { image: from.image.value.into(), name, platform }
            }
            Instruction::Arg(it) => Kind::Arg(it.arguments.value.into()),
            Instruction::Env(it) => Kind::Env(it.arguments.value.into()),
            Instruction::Label(it) => Kind::Label(it.arguments.value.into()),
            Instruction::Workdir(it) => Kind::Workdir(it.arguments.value.into()),
            Instruction::User(it) => Kind::User(it.arguments.value.into()),
            Instruction::Shell(it) => Kind::Shell(owned(&it.arguments)),
            Instruction::Run(run) => Kind::Run(self.run(&run)?),
            Instruction::Copy(it) => Kind::Copy(self.copy(&it.options, &it.src, &it.dest)?),
            Instruction::Add(it) => {
                Kind::Copy(Copy { unpacks: true, ..self.copy(&it.options, &it.src, &it.dest)? })
            }
            Instruction::Cmd(it) => Kind::Cmd(self.program(&it.arguments)?),
            Instruction::Entrypoint(it) => Kind::Entrypoint(self.program(&it.arguments)?),
            Instruction::Expose(it) => Kind::Expose(owned(&it.arguments)),
            Instruction::Volume(it) => Kind::Volume(match &it.arguments {
                JsonOrStringArray::Json(paths) => owned(&paths.value),
                JsonOrStringArray::String(paths) => owned(paths),
            }),
            Instruction::Stopsignal(it) => Kind::StopSignal(it.arguments.value.into()),
            Instruction::Healthcheck(it) => {
                let program = match &it.arguments {
                    HealthcheckArguments::Cmd { arguments, .. } => Some(self.program(arguments)?),
                    _ => None,
                };
                Kind::Healthcheck(it.options.iter().map(pair_of).collect(), program)
            }
            Instruction::Maintainer(_) => Kind::Remark,
            _ => return Err("ONBUILD is not supported".into()),
        })
    }

    fn program(&self, command: &Command<'_>) -> Result<Program, String> {
        match command {
            Command::Exec(words) => Ok(Program::Words(owned(&words.value))),
            Command::Shell(script) => Ok(Program::Shell(self.joined(script.value))),
            _ => Err("this form of a command is not supported".into()),
        }
    }

    /// Joins continued lines, without the comments and the empty lines among them.
    fn joined(&self, text: &str) -> String {
        let mut joined = String::new();
        for (number, line) in text.lines().enumerate() {
            let is_remark = line.trim().is_empty() || line.trim_start().starts_with('#');
            if number == 0 || !is_remark {
                joined += line.trim_end().strip_suffix(self.escape).unwrap_or(line);
            }
        }
        joined
    }

    fn run(&mut self, run: &RunInstruction<'_>) -> Result<Program, String> {
        if let Some((name, _)) = run.options.iter().map(pair_of).next() {
            return Err(format!("RUN --{name} is not supported; take it out"));
        }
        let Command::Shell(script) = &run.arguments else { return self.program(&run.arguments) };
        let line = self.joined(&self.text[run.run.span.end..script.span.end]);
        let line = line.trim();
        let delimiters = delimiters_in(line);
        if delimiters.is_empty() {
            return Ok(Program::Shell(line.into()));
        }

        let rest = &self.text[script.span.end..];
        let start = script.span.end + rest.find('\n').map_or(rest.len(), |at| at + 1);
        let mut lines = self.text[start..].split_inclusive('\n');
        let mut end = start;
        let mut content = String::new();
        for (delimiter, strips_tabs) in &delimiters {
            loop {
                let unended = || format!("the here-document {delimiter} has no end");
                let whole = lines.next().ok_or_else(unended)?;
                end += whole.len();
                let kept = if *strips_tabs { whole.trim_start_matches('\t') } else { whole };
                if kept.trim_end_matches('\n') == delimiter {
                    break;
                }
                content += kept;
            }
        }
        self.documents_end = Some(end);

        let is_the_script = words::split(line, '\\').len() == 1 && line.starts_with("<<");
        Ok(if !is_the_script {
            Program::Shell(format!("{line}\n{}", &self.text[start..end]))
        } else if content.starts_with("#!") {
            Program::Script(content)
        } else {
            Program::Shell(content)
        })
    }

    fn copy(
        &self,
        flags: &[Flag<'_>],
        sources: &[parse_dockerfile::Source<'_>],
        destination: &UnescapedString<'_>,
    ) -> Result<Copy, String> {
        let mut copy = Copy { destination: destination.value.to_string(), ..Copy::default() };
        for (name, value) in flags.iter().map(pair_of) {
            match name.as_str() {
                "from" => copy.from = Some(value),
                "chown" => copy.owner = Some(value),
                "chmod" => copy.mode = Some(value),
                // It only lets an engine use its cache more often.
                "link" => {}
                _ => return Err(format!("--{name} is not supported")),
            }
        }
        for source in sources {
            copy.sources.push(match source {
                parse_dockerfile::Source::Path(path) => Source::Path(path.value.to_string()),
                parse_dockerfile::Source::HereDoc(document) => {
                    let delimiter = self.text[document.span.end..].lines().next();
                    Source::Document {
                        name: delimiter.unwrap_or_default().into(),
                        content: document.value.to_string(),
                        expands: document.expand,
                    }
                }
                _ => return Err("this form of a source is not supported".into()),
            });
        }
        Ok(copy)
    }
}

/// The word that ends each here-document of a line, and whether tabs are taken from the start of its lines.
fn delimiters_in(line: &str) -> Vec<(String, bool)> {
    let mut delimiters = Vec::new();
    let mut words = words::split(line, '\\').into_iter();
    while let Some(word) = words.next() {
        let after_descriptor = word.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let Some(rest) = after_descriptor.strip_prefix("<<") else { continue };
        let mut name = rest.strip_prefix('-').unwrap_or(rest);
        if name.is_empty() {
            name = words.next().unwrap_or_default();
        }
        let name = name.replace(['"', '\'', '\\'], "");
        // Anything else is a here-string, or a shift in arithmetic.
        let is_of_a_name = |letter: char| letter.is_alphanumeric() || "_-.".contains(letter);
        if name.chars().all(is_of_a_name) && name.chars().any(char::is_alphabetic) {
            delimiters.push((name, rest.starts_with('-')));
        }
    }
    delimiters
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn steps(text: &str) -> Result<Vec<(usize, Kind)>> {
        let stages = parse("Dockerfile".as_ref(), text)?.stages;
        Ok(stages.into_iter().flatten().skip(1).map(|step| (step.line, step.kind)).collect())
    }

    fn shell(script: &str) -> Kind {
        Kind::Run(Program::Shell(script.into()))
    }

    #[test]
    fn here_documents_are_found_anywhere_in_a_run() {
        let text = "FROM a\nRUN <<-E\n\techo 1\n\tE\nRUN cat <<A >x && cat << 'B'\nFROM\nA\n# b\nB\n\
                    RUN <<E\n#!/bin/x\nE\nRUN echo $((1 << 2)) '<<E' <<<x\nRUN a \\\n# no\n\n  b\nUSER c";
        assert_eq!(
            steps(text).unwrap(),
            [
                (2, shell("echo 1\n")),
                (5, shell("cat <<A >x && cat << 'B'\nFROM\nA\n# b\nB\n")),
                (10, Kind::Run(Program::Script("#!/bin/x\n".into()))),
                (13, shell("echo $((1 << 2)) '<<E' <<<x")),
                (14, shell("a   b")),
                (18, Kind::User("c".into())),
            ]
        );
    }

    #[test]
    fn another_escape_holds_after_a_here_document() {
        let found = steps("# escape=`\nFROM a\nRUN cat <<E\nE\nRUN a `\n b\\\nUSER c").unwrap();
        assert_eq!(found[1..], [(5, shell("a  b\\")), (7, Kind::User("c".into()))]);
    }

    #[test]
    fn what_cannot_be_built_is_named_with_its_line() {
        let long = format!("FROM a\n{}", "USER b\n".repeat(1000));
        for (text, cause) in [
            ("", "line 1: expected at least one FROM"),
            ("RUN a", "line 1: expected FROM"),
            ("FROM a\nRUN cat <<E\nE\n\nRUM b", "line 5: unknown instruction"),
            ("FROM a\nRUN cat <<E\nx", "line 2: the here-document E has no end"),
            (
                "FROM a\n\nRUN --mount=type=cache,target=/a b",
                "line 3: RUN --mount is not supported",
            ),
            ("FROM a\nCOPY --parents a b", "line 2: --parents is not supported"),
            ("FROM a\nONBUILD RUN b", "line 2: ONBUILD is not supported"),
            (&long, "line 1001: there are more than 1,000"),
        ] {
            let error = steps(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn each_step_stands_on_the_line_that_it_names(
            lines in prop::collection::vec(r#"(RUN |COPY |ENV |FROM )?(<<-?E|E|cat|é|\\|#|'|\[|\t| ){0,4}"#, 0..10)
        ) {
            let text = format!("FROM a\n{}", lines.join("\n"));
            let stages = parse("Dockerfile".as_ref(), &text).map(|it| it.stages).unwrap_or_default();
            for step in stages.iter().flatten() {
                prop_assert!(text.lines().nth(step.line - 1).unwrap().contains(&step.text));
            }
        }
    }
}
