//! The wording of every generated file. One of the same name in the config directory replaces it.

use anyhow::Result;

use crate::environment::Environment;
use crate::files::read_text;
use crate::manifest::fill;

pub struct Template {
    pub name: &'static str,
    built_in: &'static str,
}

macro_rules! templates {
    ($($constant:ident = $name:literal;)*) => {$(
        pub const $constant: Template =
            Template { name: $name, built_in: include_str!(concat!("templates/", $name)) };
    )*};
}

templates! {
    HANDOFF = "HANDOFF.md";
    GAMEPLAN = "REINCARNATION_GAMEPLAN.md";
    PULSE = "CURRENT_PULSE.md";
    ISSUES = "ISSUE_TRACKER.md";
    RECORDER = "LAST_SESSION_FLIGHT_RECORDER.md";
    PROMPT = "prompt.md";
    POINTER = "pointer.md";
    OPERATOR = "OPERATOR_PROFILE.md";
    ARCHITECTURE = "PROJECT_ARCHITECTURE.md";
}

impl Template {
    /// The text, ending in one newline.
    pub fn render(&self, env: &Environment, values: &[(&str, &str)]) -> Result<String> {
        let own = env.config_dir().join("templates").join(self.name);
        let text = match own.symlink_metadata() {
            Ok(_) => read_text(&own)?.replace("\r\n", "\n"),
            Err(_) => self.built_in.to_owned(),
        };
        Ok(fill(&text, values).trim_end().to_owned() + "\n")
    }
}
