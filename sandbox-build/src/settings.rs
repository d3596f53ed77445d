//! What the instructions of a stage have said so far, apart from its files.

use std::path::PathBuf;

use cofferdam_runtime::{normalize, parse_duration};
use serde_json::{Value, json};

use crate::dockerfile::Program;
use crate::words::{self, Variables};

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone)]
pub(crate) struct Settings {
    /// The object `config` of the image's configuration.
    pub(crate) config: Value,
    /// The values of the `ARG`s that the stage has declared.
    pub(crate) arguments: Variables,
    /// An `ENTRYPOINT` takes away the `CMD` of the image beneath, but not one of this stage.
    has_own_command: bool,
    escape: char,
}

impl Settings {
    pub(crate) fn new(config: Value, arguments: Variables, escape: char) -> Self {
        let config = if config.is_object() { config } else { json!({}) };
        let mut settings = Self { config, arguments, has_own_command: false, escape };
        if !settings.env().contains_key("PATH") {
            settings.set_variable("PATH", USUAL_PATH);
        }
        settings
    }

    fn list(&self, key: &str) -> Vec<String> {
        let items = self.config[key].as_array().into_iter().flatten();
        items.filter_map(Value::as_str).map(Into::into).collect()
    }

    fn env(&self) -> Variables {
        let pairs = self.list("Env");
        let pairs = pairs.iter().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// An `ENV` overrules an `ARG` of the same name.
    pub(crate) fn variables(&self) -> Variables {
        self.arguments.clone().into_iter().chain(self.env()).collect()
    }

    pub(crate) fn expand(&self, word: &str) -> Result<String, String> {
        words::expand(word, &self.variables(), self.escape)
    }

    pub(crate) fn user(&self) -> &str {
        self.config["User"].as_str().unwrap_or_default()
    }

    /// The absolute path that this one stands for, from the working directory.
    pub(crate) fn locate(&self, path: &str) -> Result<PathBuf, String> {
        let directory =
            PathBuf::from("/").join(self.config["WorkingDir"].as_str().unwrap_or_default());
        normalize(&directory, path.as_ref()).map_err(|error| error.to_string())
    }

    pub(crate) fn argv(&self, program: &Program) -> Vec<String> {
        let script = match program {
            Program::Words(words) => return words.clone(),
            Program::Shell(script) | Program::Script(script) => script,
        };
        let mut argv = self.list("Shell");
        if argv.is_empty() {
            argv = vec!["/bin/sh".into(), "-c".into()];
        }
        argv.push(script.clone());
        argv
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        let mut pairs = self.list("Env");
        let new = format!("{name}={value}");
        match pairs.iter_mut().find(|pair| pair.split('=').next() == Some(name)) {
            Some(old) => *old = new,
            None => pairs.push(new),
        }
        self.config["Env"] = json!(pairs);
    }

    /// Reads `NAME=VALUE ...`, or the older `NAME VALUE`. All see the variables as they were before the line.
    fn pairs(&self, text: &str) -> Result<Vec<(String, String)>, String> {
        let words = words::split(text, self.escape);
        let first = words.first().copied().unwrap_or_default();
        let mut pairs = Vec::new();
        if !first.contains('=') && words.len() > 1 {
            pairs.push((first, text.trim_start()[first.len()..].trim()));
        } else {
            for word in words {
                pairs.push(word.split_once('=').ok_or_else(|| format!("{word} has no value"))?);
            }
        }
        let expand = |(name, value)| match self.expand(name)? {
            name if name.is_empty() => Err("a name is empty".into()),
            name => Ok((name, self.expand(value)?)),
        };
        pairs.into_iter().map(expand).collect()
    }

    pub(crate) fn set_env(&mut self, text: &str) -> Result<(), String> {
        for (name, value) in self.pairs(text)? {
            self.set_variable(&name, &value);
        }
        Ok(())
    }

    pub(crate) fn set_labels(&mut self, text: &str) -> Result<(), String> {
        for (name, value) in self.pairs(text)? {
            self.insert("Labels", &name, value.into());
        }
        Ok(())
    }

    /// Declares each `NAME` or `NAME=DEFAULT`, and returns the names. `given` overrules a default, and `outer` is
    /// for a name that has neither.
    pub(crate) fn declare(
        &mut self,
        text: &str,
        given: &Variables,
        outer: &Variables,
    ) -> Result<Vec<String>, String> {
        let mut names = Vec::new();
        for word in words::split(text, self.escape) {
            let (name, default) = word.split_once('=').unzip();
            let name = name.unwrap_or(word);
            let default = default.map(|default| self.expand(default)).transpose()?;
            let value = given.get(name).cloned().or(default).or_else(|| outer.get(name).cloned());
            self.arguments.extend(value.map(|value| (name.into(), value)));
            names.push(name.into());
        }
        Ok(names)
    }

    pub(crate) fn set_command(&mut self, program: &Program) {
        self.config["Cmd"] = json!(self.argv(program));
        self.has_own_command = true;
    }

    pub(crate) fn set_entrypoint(&mut self, program: &Program) {
        self.config["Entrypoint"] = json!(self.argv(program));
        if !self.has_own_command {
            self.config["Cmd"] = Value::Null;
        }
    }

    pub(crate) fn expose(&mut self, words: &[String]) -> Result<(), String> {
        for word in words {
            for port in self.expand(word)?.split_whitespace() {
                let (numbers, protocol) = port.split_once('/').unwrap_or((port, "tcp"));
                let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
                let number =
                    |text: &str| text.parse::<u16>().map_err(|_| format!("{port} is no port"));
                for number in number(first)?..=number(last)? {
                    let key = format!("{number}/{}", protocol.to_lowercase());
                    self.insert("ExposedPorts", &key, json!({}));
                }
            }
        }
        Ok(())
    }

    pub(crate) fn add_volumes(&mut self, paths: &[String]) -> Result<(), String> {
        for path in paths {
            self.insert("Volumes", &self.expand(path)?, json!({}));
        }
        Ok(())
    }

    pub(crate) fn set_healthcheck(
        &mut self,
        flags: &[(String, String)],
        program: Option<&Program>,
    ) -> Result<(), String> {
        let test = match program {
            None => vec!["NONE".to_owned()],
            Some(Program::Words(words)) => [&["CMD".into()], &words[..]].concat(),
            Some(Program::Shell(line) | Program::Script(line)) => {
                vec!["CMD-SHELL".into(), line.clone()]
            }
        };
        let mut check = json!({ "Test": test });
        for (name, value) in flags {
            let nanoseconds = || parse_duration(value).ok().map(|time| time.as_nanos() as u64);
            let (key, number) = match name.as_str() {
                "interval" => ("Interval", nanoseconds()),
                "timeout" => ("Timeout", nanoseconds()),
                "start-period" => ("StartPeriod", nanoseconds()),
                "start-interval" => ("StartInterval", nanoseconds()),
                "retries" => ("Retries", value.parse().ok()),
                _ => return Err(format!("--{name} is not supported")),
            };
            check[key] = number.ok_or_else(|| format!("--{name} cannot be {value}"))?.into();
        }
        self.config["Healthcheck"] = check;
        Ok(())
    }

    fn insert(&mut self, table: &str, key: &str, value: Value) {
        if !self.config[table].is_object() {
            self.config[table] = json!({});
        }
        self.config[table][key] = value;
    }
}
