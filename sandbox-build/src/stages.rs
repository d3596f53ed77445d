//! Goes through the stages that the target needs, and takes each step from the cache or makes it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use cofferdam_image::store::{Steps, UnpackedImage, resolve_in};
use cofferdam_image::{ARCHITECTURE, set_up};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::text::{first_few, printable};
use cofferdam_runtime::{Error, Result};
use cofferdam_workspace::blocking::run_blocking;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::dockerfile::{Copy, Dockerfile, Kind, Program, Source, Step};
use crate::files::{Content, Files, Item, Taken};
use crate::layer::{Destination, LayerWriter};
use crate::run::Run;
use crate::settings::Settings;
use crate::words::{self, Variables};
use crate::{Built, ImageBuild, accounts};

/// A stage, as far as it has come.
#[derive(Clone)]
struct Stage {
    files: UnpackedImage,
    settings: Settings,
}

enum Origin {
    Stage(usize),
    Image(String),
}

struct Builder<'a> {
    asked: &'a ImageBuild,
    dockerfile: &'a Dockerfile,
    steps: &'a Steps,
    spec: &'a Spec,
    name: &'a str,
    /// The values of the `ARG`s before the first stage.
    outer: Variables,
    declared: BTreeSet<String>,
    finished: BTreeMap<usize, Stage>,
    /// The directory is scanned when it is first needed.
    context: Option<Arc<Files>>,
    left_out: BTreeSet<PathBuf>,
}

fn reason(text: String) -> Error {
    Error::other(printable(text))
}

pub(crate) async fn build(
    asked: &ImageBuild,
    dockerfile: &Dockerfile,
    steps: &Steps,
    spec: &Spec,
    name: &str,
) -> Result<Built> {
    let mut builder = Builder {
        asked,
        dockerfile,
        steps,
        spec,
        name,
        outer: platform_arguments(),
        declared: BTreeSet::new(),
        finished: BTreeMap::new(),
        context: None,
        left_out: BTreeSet::new(),
    };
    builder.read_preamble()?;
    let target = builder.target()?;
    for index in builder.needed_for(target)? {
        let stage = builder.build_stage(index).await?;
        builder.finished.insert(index, stage);
    }
    let Stage { files, settings } = builder.finished[&target].clone();
    let image = steps.keep(files, settings.config, name).await?;
    Ok(Built { image, notes: builder.notes() })
}

fn platform_arguments() -> Variables {
    let mut arguments = Variables::new();
    for side in ["BUILD", "TARGET"] {
        arguments.insert(format!("{side}PLATFORM"), format!("linux/{ARCHITECTURE}"));
        arguments.insert(format!("{side}OS"), "linux".into());
        arguments.insert(format!("{side}ARCH"), ARCHITECTURE.into());
    }
    arguments
}

impl Builder<'_> {
    /// A refusal by the policy, or by this machine, keeps its kind.
    fn at(&self, step: &Step, error: Error) -> Error {
        match error {
            Error::Denied(_) | Error::Unenforceable { .. } | Error::Audit(_) => error,
            Error::Unavailable { reason, fix } => {
                Error::Unavailable { reason: format!("line {}: {reason}", step.line), fix }
            }
            Error::Invalid { reason, .. } => self.dockerfile.error(step.line, reason),
            other => self.dockerfile.error(step.line, other),
        }
    }

    fn read_preamble(&mut self) -> Result<()> {
        let mut settings = Settings::new(Value::Null, self.outer.clone(), self.dockerfile.escape);
        for step in &self.dockerfile.preamble {
            let Kind::Arg(text) = &step.kind else { continue };
            let names = settings.declare(text, &self.asked.arguments, &self.outer);
            self.declared.extend(names.map_err(|cause| self.dockerfile.error(step.line, cause))?);
        }
        self.outer = settings.arguments;
        Ok(())
    }

    fn expand_outside(&self, word: &str) -> Result<String> {
        words::expand(word, &self.outer, self.dockerfile.escape).map_err(reason)
    }

    /// The stage of this name, among those before `end`.
    fn stage_named(&self, wanted: &str, end: usize) -> Option<usize> {
        let wanted = Some(wanted.to_lowercase());
        let is_named = |stage: &Vec<Step>| matches!(&stage[0].kind, Kind::From { name, .. } if *name == wanted);
        self.dockerfile.stages[..end].iter().rposition(is_named)
    }

    /// What a `FROM` or a `COPY --from` of stage `index` names.
    fn origin_of(&self, step: &Step, index: usize) -> Result<Option<Origin>> {
        let (Kind::From { image: named, .. } | Kind::Copy(Copy { from: Some(named), .. })) =
            &step.kind
        else {
            return Ok(None);
        };
        let named = self.expand_outside(named)?;
        let is_a_copy = matches!(step.kind, Kind::Copy(_));
        let is_later = self.stage_named(&named, self.dockerfile.stages.len()).is_some();
        match (self.stage_named(&named, index), named.parse::<usize>()) {
            (Some(earlier), _) => Ok(Some(Origin::Stage(earlier))),
            (_, Ok(number)) if is_a_copy && number < index => Ok(Some(Origin::Stage(number))),
            (_, number) if is_a_copy && (number.is_ok() || is_later) => {
                Err(reason(format!("the stage {named} does not come before this one")))
            }
            _ => Ok(Some(Origin::Image(named))),
        }
    }

    fn target(&self) -> Result<usize> {
        let count = self.dockerfile.stages.len();
        let Some(name) = &self.asked.target else { return Ok(count - 1) };
        let unknown =
            || Error::invalid("target", format!("the Dockerfile has no stage named {name}"));
        self.stage_named(name, count).ok_or_else(unknown)
    }

    fn needed_for(&self, target: usize) -> Result<BTreeSet<usize>> {
        let mut needed = BTreeSet::from([target]);
        for index in (0..=target).rev() {
            if !needed.contains(&index) {
                continue;
            }
            for step in &self.dockerfile.stages[index] {
                let origin = self.origin_of(step, index).map_err(|error| self.at(step, error))?;
                if let Some(Origin::Stage(earlier)) = origin {
                    needed.insert(earlier);
                }
            }
        }
        Ok(needed)
    }

    async fn open(&self, origin: Origin) -> Result<Stage> {
        let escape = self.dockerfile.escape;
        let files = match origin {
            Origin::Stage(index) => {
                let Stage { files, settings } = self.finished[&index].clone();
                let settings = Settings::new(settings.config, settings.arguments, escape);
                return Ok(Stage { files, settings });
            }
            Origin::Image(name) if name == "scratch" => self.steps.empty().await?,
            Origin::Image(name) => self.steps.named(self.spec, &name, self.asked.pull).await?,
        };
        let config = self.steps.settings_of(&files)?;
        Ok(Stage { files, settings: Settings::new(config, Variables::new(), escape) })
    }

    async fn build_stage(&mut self, index: usize) -> Result<Stage> {
        let steps = &self.dockerfile.stages[index];
        let mut stage =
            self.begin(&steps[0], index).await.map_err(|error| self.at(&steps[0], error))?;
        for step in &steps[1..] {
            let done = self.carry_out(&mut stage, step, index).await;
            done.map_err(|error| self.at(step, error))?;
        }
        Ok(stage)
    }

    async fn begin(&self, from: &Step, index: usize) -> Result<Stage> {
        self.steps.observer().building(from.line, &from.text, false);
        if let Kind::From { platform: Some(platform), .. } = &from.kind {
            let own = format!("linux/{ARCHITECTURE}");
            let wanted = self.expand_outside(platform)?;
            if !wanted.is_empty() && wanted.trim_end_matches("/v8") != own {
                return Err(reason(format!("this host builds for {own}, and not for {wanted}")));
            }
        }
        let origin =
            self.origin_of(from, index)?.ok_or_else(|| reason("FROM is missing".into()))?;
        let stage = self.open(origin).await?;
        if stage.settings.config["OnBuild"].as_array().is_some_and(|triggers| !triggers.is_empty())
        {
            return Err(reason("the image has ONBUILD, which is not supported".into()));
        }
        Ok(stage)
    }

    async fn carry_out(&mut self, stage: &mut Stage, step: &Step, index: usize) -> Result<()> {
        let settings = &mut stage.settings;
        match &step.kind {
            Kind::Run(program) => return self.run(stage, step, program).await,
            Kind::Copy(copy) => return self.copy(stage, step, copy, index).await,
            Kind::Workdir(path) => return self.enter(stage, step, path).await,
            Kind::Arg(text) => {
                let names = settings.declare(text, &self.asked.arguments, &self.outer);
                self.declared.extend(names.map_err(reason)?);
            }
            Kind::Env(text) => settings.set_env(text).map_err(reason)?,
            Kind::Label(text) => settings.set_labels(text).map_err(reason)?,
            Kind::User(user) => {
                settings.config["User"] = settings.expand(user).map_err(reason)?.into()
            }
            Kind::Shell(words) => settings.config["Shell"] = json!(words),
            Kind::Cmd(program) => settings.set_command(program),
            Kind::Entrypoint(program) => settings.set_entrypoint(program),
            Kind::Expose(ports) => settings.expose(ports).map_err(reason)?,
            Kind::Volume(paths) => settings.add_volumes(paths).map_err(reason)?,
            Kind::StopSignal(signal) => {
                settings.config["StopSignal"] = settings.expand(signal).map_err(reason)?.into();
            }
            Kind::Healthcheck(flags, program) => {
                settings.set_healthcheck(flags, program.as_ref()).map_err(reason)?;
            }
            Kind::From { .. } | Kind::Remark => {}
        }
        Ok(())
    }

    /// Moves the stage on if the cache has this step. Otherwise it returns the key for its result.
    async fn look_up(
        &self,
        stage: &mut Stage,
        step: &Step,
        inputs: Value,
    ) -> Result<Option<String>> {
        let inputs = json!([stage.files.id().digest(), stage.files.files_key(), inputs]);
        let key = hex::encode(Sha256::digest(inputs.to_string()));
        let found = if self.asked.uses_cache { self.steps.find(&key).await? } else { None };
        self.steps.observer().building(step.line, &step.text, found.is_some());
        let Some(found) = found else { return Ok(Some(key)) };
        stage.files = found;
        Ok(None)
    }

    async fn run(&mut self, stage: &mut Stage, step: &Step, program: &Program) -> Result<()> {
        let run = Run::new(program, &stage.settings, &stage.files).map_err(reason)?;
        let Some(key) = self.look_up(stage, step, json!({ "run": run })).await? else {
            return Ok(());
        };
        let script = cofferdam_runtime::text::command_line(stage.settings.argv(program));
        let work = run.carry_out((self.steps, &key), self.spec, stage.files.clone());
        let (files, left_out) = set_up::recorded(self.spec, self.name, &script, work).await?;
        stage.files = files;
        self.left_out.extend(left_out);
        Ok(())
    }

    async fn enter(&self, stage: &mut Stage, step: &Step, path: &str) -> Result<()> {
        let path = stage.settings.expand(path).and_then(|path| stage.settings.locate(&path));
        let path = path.map_err(reason)?;
        stage.settings.config["WorkingDir"] = json!(path);
        let root = stage.files.root();
        let real = resolve_in(&root, &path).map_err(Error::other)?;
        if root.join(real.strip_prefix("/").unwrap_or(&real)).is_dir() {
            return Ok(());
        }
        let owner = accounts::owner(&stage.files, stage.settings.user()).map_err(reason)?;
        let inputs = json!({ "directory": path, "owner": owner });
        let Some(key) = self.look_up(stage, step, inputs).await? else { return Ok(()) };
        let destination = Destination { path, owner: Some(owner), ..Destination::default() };
        let fill = move |out: &mut dyn io::Write| {
            LayerWriter::new(out, &root, &destination).write_directory().map_err(Error::other)
        };
        stage.files = self.steps.add_layer(&key, stage.files.clone(), fill).await?;
        Ok(())
    }

    async fn context(&mut self) -> Result<Arc<Files>> {
        if let Some(files) = &self.context {
            return Ok(files.clone());
        }
        let asked = self.asked.clone();
        let patterns = self.spec.workspace().patterns().to_vec();
        let files =
            run_blocking(move || Files::of_context(&asked.context, &asked.file, &patterns)).await?;
        Ok(self.context.insert(Arc::new(files)).clone())
    }

    async fn copy(
        &mut self,
        stage: &mut Stage,
        step: &Step,
        copy: &Copy,
        index: usize,
    ) -> Result<()> {
        let destination = destination_of(copy, stage).map_err(reason)?;
        let sources = expand_sources(copy, &stage.settings).map_err(reason)?;
        let mut inputs = json!({ "to": format!("{destination:?}") });
        let root = stage.files.root();

        // An image never changes, so its files need not be read to know whether the step is the same.
        if let Some(origin) = self.origin_of(step, index)? {
            let image = self.open(origin).await?.files;
            inputs["from"] = json!([image.files_key(), format!("{sources:?}")]);
            let Some(key) = self.look_up(stage, step, inputs).await? else { return Ok(()) };
            let fill = move |out: &mut dyn io::Write| {
                let files = Files::of_image(&image)?;
                let taken = take(&files, sources, &mut BTreeSet::new())?;
                LayerWriter::new(out, &root, &destination)
                    .write(&files, &taken)
                    .map_err(Error::other)
            };
            stage.files = self.steps.add_layer(&key, stage.files.clone(), fill).await?;
            return Ok(());
        }

        let files = self.context().await?;
        let look = move || {
            let mut hidden = BTreeSet::new();
            let taken = take(&files, sources, &mut hidden)?;
            let fingerprint = files.fingerprint(&taken).map_err(Error::other)?;
            Ok((files, taken, fingerprint, hidden))
        };
        let (files, taken, fingerprint, hidden) = run_blocking(look).await?;
        self.left_out.extend(hidden);
        inputs["files"] = fingerprint.into();
        let Some(key) = self.look_up(stage, step, inputs).await? else { return Ok(()) };
        let fill = move |out: &mut dyn io::Write| {
            LayerWriter::new(out, &root, &destination).write(&files, &taken).map_err(Error::other)
        };
        stage.files = self.steps.add_layer(&key, stage.files.clone(), fill).await?;
        Ok(())
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.left_out.is_empty() {
            let paths = first_few(&self.left_out.iter().collect::<Vec<_>>());
            notes.push(format!("left out of the image, as hidden or secret: {paths}"));
        }
        for name in self.asked.arguments.keys().filter(|name| !self.declared.contains(*name)) {
            notes.push(format!(
                "no ARG of the stages that were built is called {}",
                printable(name)
            ));
        }
        notes
    }
}

fn destination_of(copy: &Copy, Stage { files, settings }: &Stage) -> Result<Destination, String> {
    let written = settings.expand(&copy.destination)?;
    let owner = |named: &String| accounts::owner(files, &settings.expand(named)?);
    let mode = |written: &String| match u32::from_str_radix(&settings.expand(written)?, 8) {
        Ok(mode @ ..=0o7777) => Ok(mode),
        _ => Err(format!("--chmod takes an octal number such as 755, and not {written}")),
    };
    Ok(Destination {
        path: settings.locate(&written)?,
        is_written_as_directory: matches!(written.rsplit('/').next(), Some("" | "." | "..")),
        owner: copy.owner.as_ref().map(owner).transpose()?,
        mode: copy.mode.as_ref().map(mode).transpose()?,
        unpacks: copy.unpacks,
    })
}

fn expand_sources(copy: &Copy, settings: &Settings) -> Result<Vec<Source>, String> {
    let mut sources = Vec::new();
    for source in &copy.sources {
        sources.push(match source {
            Source::Path(path) => {
                let path = settings.expand(path)?;
                if path.contains("://") || path.starts_with("git@") {
                    return Err("only local files can be added; fetch this one in a RUN".into());
                }
                Source::Path(path)
            }
            Source::Document { name, content, expands } => {
                let mut content = content.clone();
                if *expands {
                    content = words::expand_document(&content, &settings.variables())?;
                }
                Source::Document { name: name.clone(), content, expands: false }
            }
        });
    }
    Ok(sources)
}

/// A wildcard may match nothing, as long as the instruction takes something.
fn take(files: &Files, sources: Vec<Source>, hidden: &mut BTreeSet<PathBuf>) -> Result<Vec<Taken>> {
    let mut taken = Vec::new();
    for source in sources {
        match source {
            Source::Path(path) => {
                taken.extend(
                    files.take(&path, hidden).map_err(|error| Error::io("copy", &path, error))?,
                );
            }
            Source::Document { name, content, .. } => {
                let content = Content::Bytes(content.into());
                let item =
                    Item { name: name.into(), content, mode: 0o644, owner: (0, 0), modified: 0 };
                taken.push(Taken::File(item));
            }
        }
    }
    if taken.is_empty() {
        return Err(reason("no file matches".into()));
    }
    Ok(taken)
}
