//! Settings, layered: flags over `AGBOX_*` variables over the config file's sections.
//!
//! The config file lives outside every workspace, so nothing that a box writes can change them.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use camino::Utf8PathBuf;
use serde::{Deserialize, Serialize};

use super::workspace::{Workspace, resolve};
use crate::engine::{EngineChoice, NetworkMode};
use crate::environment::Environment;
use crate::error::Hint;
use crate::files::{parse_toml, read_text};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum HistoryMode {
    /// Only this workspace's conversations, copied in and published back
    #[default]
    Workspace,
    /// The host's directories, live: the box can read and delete every project's conversations
    Shared,
}

// One layer of settings. The flags of `run` and `shell` are the config file's keys. A doc comment
// here would become the help of each command that has them.
#[derive(Clone, Debug, Default, Deserialize, clap::Args)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    /// What runs the box [default: auto]
    #[arg(long)]
    pub engine: Option<EngineChoice>,
    /// Use this image instead of the host's system
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
    /// Which conversations the box gets [default: workspace]
    #[arg(long)]
    pub history: Option<HistoryMode>,
    /// What the box can reach [default: open]
    #[arg(long)]
    pub network: Option<NetworkMode>,
    /// Reach only this host, `*.domain` or `host:port`, and the harness's own; repeatable
    #[arg(long, value_name = "HOST")]
    pub allow: Vec<String>,
    /// Serve this port of the box on the host's loopback; repeatable
    #[arg(long, value_name = "PORT")]
    pub publish: Vec<u16>,
    /// Take settings, rules and the login from this profile
    #[arg(long, value_name = "NAME")]
    pub profile: Option<String>,
    /// Also mount this path, read-only unless it ends in `:rw`; repeatable
    #[arg(long, value_name = "PATH[:rw]")]
    pub mount: Vec<String>,
    /// Set a variable in the box, or pass the host's on; repeatable
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
    /// Let the box use your SSH agent
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub ssh_agent: Option<bool>,
    /// Also mirror your MCP servers and hooks, with any secrets in their definitions
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub extensions: Option<bool>,
    /// Limit the box's memory, as in 512m or 4g
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<ByteSize>,
    /// Limit the box to this many CPUs
    #[arg(long, value_name = "NUMBER")]
    pub cpus: Option<f64>,
    /// Limit the number of processes in the box
    #[arg(long, value_name = "NUMBER")]
    pub processes: Option<u32>,
    /// Give the harness this long to exit before it is killed [default: the manifest's]
    #[arg(long, value_name = "SECONDS")]
    pub grace: Option<u64>,
    /// Leave this shared file of the store unmerged; repeatable
    #[arg(long, value_name = "FILE")]
    pub skip_merge: Vec<String>,
    /// Print only warnings and errors
    #[arg(long, short, num_args = 0, default_missing_value = "true")]
    pub quiet: Option<bool>,

    /// The harness that runs when none is named.
    #[arg(skip)]
    pub harness: Option<String>,
    /// A shell command whose output is the hand-off's list of open issues.
    #[arg(skip)]
    pub issues_command: Option<String>,
    /// A shell command whose output is the hand-off's mail.
    #[arg(skip)]
    pub mail_command: Option<String>,
    /// Sections for the workspaces at or below a directory.
    #[arg(skip)]
    workspace: BTreeMap<String, Settings>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ByteSize(pub u64);

impl std::str::FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_lowercase();
        let size = [("k", 10), ("m", 20), ("g", 30)].iter().find_map(|(unit, shift)| {
            let number: u64 = lower.trim_end_matches('b').strip_suffix(unit)?.parse().ok()?;
            number.checked_mul(1 << shift)
        });
        size.map(Self).ok_or_else(|| format!("`{text}` is not a size such as 512m or 4g"))
    }
}

impl TryFrom<String> for ByteSize {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

pub fn config_file(env: &Environment) -> Utf8PathBuf {
    env.config_dir().join("config.toml")
}

impl Settings {
    /// These flags, completed from the variables and the config file.
    pub fn resolve(self, env: &Environment, workspace: &Workspace) -> Result<Self> {
        let mut file = Self::read(&config_file(env))?;
        let mut sections = Vec::new();
        for (dir, section) in std::mem::take(&mut file.workspace) {
            let dir = env.absolute(&dir);
            if workspace.logical.starts_with(&dir) || workspace.resolved.starts_with(resolve(&dir))
            {
                sections.push((dir.components().count(), section));
            }
        }
        sections.sort_by_key(|(depth, _)| *depth);
        let file = sections.into_iter().fold(file, |lower, (_, section)| section.over(lower));
        Ok(self.over(Self::from_variables(env)?).over(file))
    }

    /// A config file; a missing one is empty.
    pub fn read(path: &camino::Utf8Path) -> Result<Self> {
        if path.symlink_metadata().is_err() {
            return Ok(Self::default());
        }
        let text = read_text(path)?;
        let checked =
            parse_toml(path.as_str(), &text).and_then(|file: Self| match file.misplaced() {
                None => Ok(file),
                Some((value, fault)) => {
                    let line = text.lines().position(|line| line.contains(value)).unwrap_or(0) + 1;
                    Err(anyhow!("{path}:{line}: `{value}` {fault}"))
                }
            });
        checked.hint("correct that line; the keys are the options in `agbox run --help`")
    }

    /// A relative path would mean something else in every directory.
    fn misplaced(&self) -> Option<(&str, &'static str)> {
        let sections = || self.workspace.values();
        let mounts = sections().chain([self]).flat_map(|layer| &layer.mount);
        let relative =
            self.workspace.keys().chain(mounts).find(|path| !path.starts_with(['/', '~']));
        let nested = sections().find_map(|section| section.workspace.keys().next());
        (relative.map(|path| (path.as_str(), "must start with `/` or `~`")))
            .or(nested.map(|dir| (dir.as_str(), "is a section inside another section")))
    }

    /// Each `AGBOX_KEY` sets the key of that name; a list is separated by commas.
    fn from_variables(env: &Environment) -> Result<Self> {
        const KEYS: &str = "harness engine image history network allow publish profile mount env \
                            ssh_agent extensions memory cpus processes grace skip_merge quiet";
        let mut settings = Self::default();
        for key in KEYS.split(' ') {
            let variable = format!("AGBOX_{}", key.to_uppercase());
            let Some(text) = env.var(&variable) else { continue };
            let typed = |text: &str| text.parse().unwrap_or_else(|_| toml::Value::from(text));
            let list = toml::Value::Array(text.split(',').map(str::trim).map(typed).collect());
            let switch =
                ["0", "1"].iter().position(|digit| *digit == text).map(|on| (on == 1).into());
            let read = |value| toml::Table::from_iter([(key.to_owned(), value)]).try_into::<Self>();
            let mut readings = [typed(text), list].into_iter().chain(switch).map(read);
            let layer = read(text.into())
                .or_else(|error| readings.find(Result::is_ok).unwrap_or(Err(error)));
            let layer = layer.map_err(|error| anyhow!("{variable}: {}", error.message()));
            settings = settings.over(layer.hint(format!("correct or unset {variable}"))?);
        }
        Ok(settings)
    }

    /// A single value hides the lower layer's, and lists add up. Choosing a network that has no use
    /// for the lower layer's rules sets those aside.
    pub fn over(self, mut lower: Self) -> Self {
        match self.network {
            Some(NetworkMode::None | NetworkMode::Host) => {
                (lower.allow, lower.publish) = Default::default()
            }
            Some(NetworkMode::Bridge) => lower.allow.clear(),
            Some(NetworkMode::Open) | None => {}
        }
        Self {
            engine: self.engine.or(lower.engine),
            image: self.image.or(lower.image),
            history: self.history.or(lower.history),
            network: self.network.or(lower.network),
            allow: [lower.allow, self.allow].concat(),
            publish: [lower.publish, self.publish].concat(),
            profile: self.profile.or(lower.profile),
            mount: [lower.mount, self.mount].concat(),
            env: [lower.env, self.env].concat(),
            ssh_agent: self.ssh_agent.or(lower.ssh_agent),
            extensions: self.extensions.or(lower.extensions),
            memory: self.memory.or(lower.memory),
            cpus: self.cpus.or(lower.cpus),
            processes: self.processes.or(lower.processes),
            grace: self.grace.or(lower.grace),
            skip_merge: [lower.skip_merge, self.skip_merge].concat(),
            quiet: self.quiet.or(lower.quiet),
            harness: self.harness.or(lower.harness),
            issues_command: self.issues_command.or(lower.issues_command),
            mail_command: self.mail_command.or(lower.mail_command),
            workspace: BTreeMap::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::one_line;
    use crate::testing::{scratch, write};

    fn resolved(config: &str, variables: &[(&str, &str)], flags: Settings) -> Result<Settings> {
        let home = scratch();
        write(&home.path.join("src/shop/README"), "");
        let mut env = Environment::for_test(&home.path, &home.path.join("src/shop"));
        env.vars
            .extend(variables.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        write(&config_file(&env), config);
        flags.resolve(&env, &Workspace::find(&env)?)
    }

    #[test]
    fn flags_beat_variables_which_beat_sections_which_beat_the_top() {
        let config = "\u{feff}engine = 'docker'\r\nimage = 'a'\r\ngrace = 1\r\ncpus = 1\r\nallow = ['x']\r\n\
                      [workspace.'~/src']\nimage = 'b'\ngrace = 2\ncpus = 2\n\
                      [workspace.'~/src/shop2']\nengine = 'podman'";
        let variables = [
            ("AGBOX_GRACE", "3"),
            ("AGBOX_CPUS", "3"),
            ("AGBOX_ALLOW", "y,z"),
            ("AGBOX_QUIET", "1"),
        ];
        let flags = Settings { cpus: Some(4.0), ..Settings::default() };
        let settings = resolved(config, &variables, flags).unwrap();
        assert_eq!(settings.engine, Some(EngineChoice::Docker));
        assert_eq!(settings.image.as_deref(), Some("b"));
        assert_eq!(
            (settings.grace, settings.cpus, settings.quiet),
            (Some(3), Some(4.0), Some(true))
        );
        assert_eq!(settings.allow, ["x", "y", "z"]);
    }

    #[test]
    fn a_flag_can_choose_no_network_whatever_the_config_allows() {
        let flags = Settings { network: Some(NetworkMode::None), ..Settings::default() };
        let settings = resolved("allow = ['x']\npublish = [80]", &[], flags).unwrap();
        assert!(settings.allow.is_empty() && settings.publish.is_empty());
    }

    #[test]
    fn a_fault_names_where_it_is() {
        let fault = |config, variables| {
            one_line(&resolved(config, variables, Settings::default()).unwrap_err())
        };
        assert!(
            fault("env = 'TOKEN=secret'", &[])
                .ends_with(":1: invalid type: a string, expected a sequence")
        );
        assert!(fault("\nengin = 'x'", &[]).contains("config.toml:2: unknown field `engin`"));
        assert!(
            fault("\n\nmount = ['data']", &[]).contains("config.toml:3: `data` must start with")
        );
        assert!(
            fault("", &[("AGBOX_ENGINE", "lxc")])
                .starts_with("AGBOX_ENGINE: unknown variant `lxc`")
        );
    }
}
