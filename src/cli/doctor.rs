//! `agbox doctor`.

use anyhow::Result;

use super::{print_json, print_table};
use crate::doctor::{Check, Health, examine};
use crate::environment::Environment;
use crate::plan::config::Settings;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 when a run can work, 1 when a check fails.")]
pub struct Doctor {
    /// [default: the one that `run` starts]
    harness: Option<String>,
    /// Check this profile's login
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn execute(self, env: &Environment) -> Result<u8> {
        let mut flags = Settings::default();
        flags.profile = self.profile;
        let checks = examine(env, self.harness.as_deref(), flags);
        let is_ok = checks.iter().all(|check| check.status != Health::Fail);
        match self.json {
            true => print_json(&serde_json::json!({ "ok": is_ok, "checks": checks }))?,
            false => print_checks(&checks)?,
        }
        Ok(u8::from(!is_ok))
    }
}

pub fn print_checks(checks: &[Check]) -> Result<()> {
    let mut rows = Vec::new();
    for check in checks {
        rows.push([
            format!("{:?}", check.status).to_lowercase(),
            check.name.clone(),
            check.detail.clone(),
        ]);
        rows.extend(
            check.fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]),
        );
    }
    print_table(&rows)
}
