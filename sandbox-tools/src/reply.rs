//! What a model is told.

use cofferdam_runtime::{Denial, Error, Exit, Limit};

use crate::Image;

const MOST_DENIALS: usize = 10;
const AFTER_DENIAL: &str = "This is the sandbox's policy, not a fault. Do not retry it or look for a \
    way around it. Go on without it, or tell the user what you need and why.";

/// The result of a call, as text for the model.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reply {
    pub(crate) text: String,
    pub(crate) is_error: bool,
    pub(crate) images: Vec<Image>,
}

/// Either way, the model gets to read it.
pub(crate) type Answer = Result<String, Failure>;

pub(crate) struct Failure(pub(crate) String);

impl Reply {
    /// What to show the model.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The pictures to show the model beside the text.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// Whether the call was wrong, was refused, or ran a command that failed.
    pub fn is_error(&self) -> bool {
        self.is_error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(match &error {
            Error::Denied(denial) => advice(std::slice::from_ref(denial)),
            _ => error.to_string(),
        })
    }
}

pub(crate) fn fail<T>(message: impl Into<String>) -> Result<T, Failure> {
    Err(Failure(message.into()))
}

/// Output, and beneath it a status in brackets.
pub(crate) fn with_status(output: &str, status: &str) -> String {
    let gap = if output.is_empty() || output.ends_with('\n') { "" } else { "\n" };
    format!("{output}{gap}[{status}]")
}

/// Output, how the command ended, and what to do about it.
pub(crate) fn with_exit(output: &str, exit: &Exit) -> String {
    let mut text = with_status(output, &exit.to_string());
    text.push_str(match exit.limit() {
        Some(Limit::Time) => "\nIf it needs longer, raise timeout_seconds or use start_process.",
        Some(Limit::Memory | Limit::Processes) => "\nRun fewer jobs at once, or on less data.",
        Some(Limit::Disk) => "\nDelete files that you no longer need.",
        _ => "",
    });
    if !exit.denials().is_empty() {
        text = format!("{text}\n{}", advice(exit.denials()));
    }
    text
}

fn advice(denials: &[Denial]) -> String {
    let line = |denial: &Denial| crate::excerpt::Excerpt::of(&format!("{denial}\n"), 400);
    denials.iter().take(MOST_DENIALS).map(line).collect::<String>() + AFTER_DENIAL
}
