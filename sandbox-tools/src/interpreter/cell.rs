//! What a cell returns.

use std::fmt::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// The result of running some Python. It displays as a model is shown it, without the pictures.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cell {
    /// What it printed, with both outputs together.
    #[serde(default)]
    pub output: String,
    /// The `repr` of its last expression, unless that is `None`, a table or a picture.
    pub value: Option<String>,
    /// What it raised.
    pub error: Option<Exception>,
    /// The frames of pandas or Polars that were its last expression, or were given to `display`.
    pub tables: Vec<Table>,
    /// Matplotlib's open figures, and other pictures that were given like tables.
    pub images: Vec<Image>,
    /// Whether it was interrupted for taking too long.
    #[serde(default)]
    pub timed_out: bool,
    /// What ended the session during this cell. The next cell starts a new one.
    pub crash: Option<String>,
    /// What had ended the session since the last result, so that this cell ran in a new one.
    pub earlier_crash: Option<String>,
}

/// A Python exception.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exception {
    /// The name of its class.
    pub name: String,
    /// Its message.
    pub message: String,
    /// The traceback, as Python prints it.
    pub traceback: String,
}

/// The first 100 rows and 50 columns of a table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Table {
    /// The columns' names. An index other than the row's number is the first column.
    pub columns: Vec<String>,
    /// Each field is a number, a boolean, null or text.
    pub rows: Vec<Vec<Value>>,
    /// How many rows the whole table has.
    pub row_count: u64,
    /// How many columns the whole table has.
    pub column_count: u64,
}

/// A picture.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// `image/png` or `image/jpeg`.
    #[serde(deserialize_with = "known_type")]
    pub mime_type: String,
    /// The file's content. It serializes as Base64.
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub data: Vec<u8>,
}

fn known_type<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let name = String::deserialize(input)?;
    match name.as_str() {
        "image/png" | "image/jpeg" => Ok(name),
        _ => Err(D::Error::custom("a picture must be a PNG or a JPEG")),
    }
}

fn to_base64<S: Serializer>(data: &[u8], out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&BASE64_STANDARD.encode(data))
}

fn from_base64<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(input)?).map_err(D::Error::custom)
}

impl Image {
    /// The content as models' APIs take it.
    pub fn base64(&self) -> String {
        BASE64_STANDARD.encode(&self.data)
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} of {} bytes", self.mime_type, self.data.len())
    }
}

impl Cell {
    /// Whether it ran to its end.
    pub fn success(&self) -> bool {
        self.error.is_none() && self.crash.is_none() && !self.timed_out
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        if let Some(cause) = &self.earlier_crash {
            parts.push(format!(
                "[The earlier session had ended: {cause}. This ran in a new one, without its variables.]"
            ));
        }
        parts.push(self.output.clone());
        parts.extend(self.tables.iter().map(ToString::to_string));
        parts.extend(self.value.clone());
        parts.extend(self.error.iter().map(|error| error.traceback.clone()));
        parts.extend(self.images.iter().map(|image| format!("[picture: {image:?}]")));
        if self.timed_out {
            parts.push("[Interrupted, because its time ran out.]".into());
        }
        if let Some(cause) = &self.crash {
            parts.push(format!(
                "[The session has ended: {cause}. The next cell starts a new one, without its variables.]"
            ));
        }
        parts.retain(|part| !part.is_empty());
        let parts: Vec<_> = parts.iter().map(|part| part.trim_end_matches('\n')).collect();
        formatter.write_str(&parts.join("\n"))
    }
}

/// A table displays in Markdown.
impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text_of = |field: &Value| field.as_str().map_or_else(|| field.to_string(), Into::into);
        write_row(formatter, self.columns.iter().cloned())?;
        write_row(formatter, self.columns.iter().map(|_| "---".into()))?;
        for row in &self.rows {
            write_row(formatter, row.iter().map(text_of))?;
        }
        let shown = (self.rows.len() as u64, self.columns.len() as u64);
        if shown != (self.row_count, self.column_count) {
            let Self { row_count, column_count, .. } = self;
            writeln!(formatter, "[part of {row_count} rows and {column_count} columns]")?;
        }
        Ok(())
    }
}

fn write_row(out: &mut impl Write, fields: impl Iterator<Item = String>) -> fmt::Result {
    for field in fields {
        write!(out, "| {} ", field.replace('|', r"\|").replace('\n', r"\n"))?;
    }
    out.write_str("|\n")
}
