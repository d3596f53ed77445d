//! A real terminal emulator, with a shell in each window.

use crate::Place;

pub(crate) struct Tmux<'a>(&'a Place);

pub(crate) struct Window<'a> {
    place: &'a Place,
    name: &'static str,
}

const TMUX: &str = "tmux -f /dev/null -S ~/../tmux";

impl<'a> Tmux<'a> {
    pub(crate) fn start(place: &'a Place) -> Self {
        // This session keeps the server alive while others are closed.
        place.sh(&format!("SHELL=/bin/sh {TMUX} new-session -d -s idle cat")).expect(0);
        Self(place)
    }

    pub(crate) fn open(&self, name: &'static str) -> Window<'a> {
        let shell = "PS1='prompt> ' PAGER= bash --norc --noprofile";
        self.0.sh(&format!("{TMUX} new-session -d -x 150 -y 50 -s {name} \"{shell}\"")).expect(0);
        let window = Window { place: self.0, name };
        window.shows("prompt>");
        window
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.0.sh(&format!("{TMUX} kill-server"));
    }
}

impl Window<'_> {
    pub(crate) fn enters(&self, line: &str) -> &Self {
        self.types(line).presses("Enter")
    }

    /// An agent takes keys that come at once for a paste.
    pub(crate) fn after_a_pause(&self) -> &Self {
        std::thread::sleep(std::time::Duration::from_secs(1));
        self
    }

    pub(crate) fn types(&self, line: &str) -> &Self {
        let mut send =
            self.place.shell(&format!("{TMUX} send-keys -t {} -l -- \"$LINE\"", self.name));
        assert!(send.env("LINE", line).status().unwrap().success());
        self
    }

    /// The key is named as tmux names it.
    pub(crate) fn presses(&self, key: &str) -> &Self {
        self.place.sh(&format!("{TMUX} send-keys -t {} '{key}'", self.name)).expect(0);
        self
    }

    /// Waits until a line of the screen matches this regular expression.
    #[track_caller]
    pub(crate) fn shows(&self, pattern: &str) -> &Self {
        self.stays_until(&format!(
            "{TMUX} capture-pane -p -J -t {} | grep -qE -- '{pattern}'",
            self.name
        ))
    }

    /// Waits until a script succeeds, and shows the screen if it never does.
    #[track_caller]
    pub(crate) fn stays_until(&self, script: &str) -> &Self {
        self.place.wait_until(&format!("{TMUX} capture-pane -p -J -t {}; {script}", self.name));
        self
    }

    /// Waits until one of tmux's formats, such as `#{alternate_on}`, has this value.
    #[track_caller]
    pub(crate) fn has(&self, format: &str, value: &str) -> &Self {
        let show = format!("{TMUX} display-message -p -t {} '{format}'", self.name);
        self.place.wait_until(&format!("{show}; test \"$({show})\" = '{value}'"));
        self
    }

    pub(crate) fn close(self) {
        self.place.sh(&format!("{TMUX} kill-session -t {}", self.name)).expect(0);
    }
}
