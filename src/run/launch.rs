//! Everything between a plan and a box that is ready to start.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};

use super::settle;
use crate::engine::{Engine, Mount, PreparedBox};
use crate::environment::Environment;
use crate::files::{Tree, Unsynced, create_private_dir, private_file, split};
use crate::plan::config::HistoryMode;
use crate::plan::{COMMAND_DIR, Plan, shared_directories};
use crate::profile::{self, login};
use crate::state::{LiveRun, RunInfo, temp_of};
use crate::sync::{Ledger, Syncer};
use crate::ui::Ui;

pub struct Launched {
    pub prepared: PreparedBox,
    pub run: LiveRun,
    /// Where this run's receipt begins in the ledger.
    pub tick: u64,
    pub ledger: Ledger,
}

pub fn launch(plan: &Plan, engine: &Engine, env: &Environment, ui: Ui) -> Result<Launched> {
    let home = &plan.home;
    let _lock = home.lock()?;
    home.create()?;
    let alone = settle::stop_orphans(home, None, ui)?;
    let open = || Syncer::open(home, &plan.harness, alone, ui);
    let recover = |syncer: &mut Syncer<'_>| {
        let tick = syncer.ledger.next_tick();
        settle::publish(syncer, home, &plan.harness, &Default::default(), tick)
            .map(|receipt| receipt.print_recovered(&plan.harness, env, ui))
    };
    // Recovery also mends what the last box did to its home, which cannot be mounted before that.
    let mut recovered = (alone && home.is_unsettled()).then(open).transpose()?;
    recovered.as_mut().map(recover).transpose()?;

    let info = RunInfo {
        pid: std::process::id(),
        started: jiff::Timestamp::now(),
        engine: engine.locator(),
        grace_seconds: plan.spec.grace.as_secs(),
        guard: plan.guard.clone(),
    };
    let mut is_waiting = home.is_unsettled();
    let run = home.begin_run(plan.run_dir.clone(), info)?;
    let fill = || {
        let mut syncer = recovered.map_or_else(open, Ok)?;
        if syncer.has_unpublished() {
            is_waiting = true;
            alone.then(|| recover(&mut syncer)).transpose()?;
            home.set_unsettled(true)?;
        }
        let tick = fill_home(plan, &mut syncer, env, ui);
        is_waiting |= syncer.has_unpublished();
        anyhow::Ok((tick?, syncer.into_ledger()))
    };
    let ready = make_mount_points(plan).and_then(|()| {
        // The box is mounted while its home is filled.
        let (prepared, filled) = rayon::join(|| engine.prepare(&plan.spec, env, ui), fill);
        Ok((prepared?, filled?))
    });
    match ready {
        Ok((prepared, (tick, ledger))) => Ok(Launched { prepared, run, tick, ledger }),
        Err(error) => run.end().remove().and(home.set_unsettled(is_waiting)).and(Err(error)),
    }
}

fn fill_home(plan: &Plan, syncer: &mut Syncer<'_>, env: &Environment, ui: Ui) -> Result<u64> {
    let furnish = || {
        link_commands(plan, env).context("cannot put the harness on the box's PATH")?;
        profile::furnish(plan, env)
    };
    let (brought_in, furnished) = rayon::join(|| syncer.bring_in(&plan.asked), furnish);
    let furnished = brought_in.and(furnished)?;
    let mut warnings = std::mem::take(&mut syncer.report).warnings;
    let mut is_new = |topic: &String| syncer.ledger.first_time(topic);
    warnings.extend(furnished.warnings.into_iter().filter(&mut is_new));
    warnings.iter().for_each(|warning| ui.warn(warning));
    let left_out: Vec<_> = furnished.left_out.into_iter().filter(&mut is_new).collect();
    if !left_out.is_empty() {
        let remedy =
            if plan.extensions { "" } else { " (--extensions brings MCP servers and hooks)" };
        ui.note(format!("left out of the box: {}{remedy}", left_out.join(", ")));
    }
    if let Some(advice) =
        login::advice(plan).filter(|advice| login::describe(plan).is_none() && is_new(advice))
    {
        ui.note(advice);
    }
    syncer.begin_receipt()
}

/// An engine makes a missing mount point as root, and then the harness cannot write beside it.
fn make_mount_points(plan: &Plan) -> Result<()> {
    if plan.home.identity.history == HistoryMode::Shared {
        shared_directories(&plan.harness).iter().try_for_each(|dir| create_private_dir(dir))?;
    }
    for generated in &plan.generated {
        let mut file = private_file()
            .open(&generated.path)
            .with_context(|| format!("cannot write {}", generated.path))?;
        file.write_all(&generated.content)?;
        file.set_permissions(PermissionsExt::from_mode(generated.mode))?;
    }
    let mounts = &plan.spec.mounts;
    if mounts.iter().any(|mount| mount.source == temp_of(&plan.run_dir)) {
        create_private_dir(&temp_of(&plan.run_dir))?;
    }
    // A root that a variable moved only counts for the harness if it exists.
    for root in plan.harness.roots.named.values() {
        plan.home
            .tree(root)?
            .make_dir("", &mut Unsynced::default())
            .with_context(|| format!("cannot make the box's {root}"))?;
    }
    for mount in mounts {
        let above = mounts.iter().filter(|outer| {
            mount.target != outer.target && mount.target.starts_with(&outer.target)
        });
        if let Some(outer) = above
            .max_by_key(|outer| outer.target.as_str().len())
            .filter(|outer| outer.source.starts_with(&plan.home.dir))
        {
            make_mount_point(outer, mount).with_context(|| {
                format!("cannot make a place for {} in the box home", mount.target)
            })?;
        }
    }
    Ok(())
}

fn make_mount_point(outer: &Mount, mount: &Mount) -> Result<()> {
    let (tree, path) =
        (Tree::untrusted(&outer.source, ""), mount.target.strip_prefix(&outer.target)?.as_str());
    if mount.source.is_dir() {
        return Ok(tree.make_dir(path, &mut Unsynced::default()).map(drop)?);
    }
    tree.make_dir(split(path).0, &mut Unsynced::default())?;
    if !tree.metadata(path)?.is_some_and(|there| there.is_file()) {
        tree.remove(path)?;
        tree.open_with(path, cap_std::fs::OpenOptions::new().write(true).create(true))?;
    }
    Ok(())
}

fn link_commands(plan: &Plan, env: &Environment) -> Result<()> {
    let tree = plan.home.tree(&env.user.home.join(COMMAND_DIR))?;
    for (name, real) in plan.program.iter().flat_map(|program| &program.commands) {
        let dir = tree.make_dir("", &mut Unsynced::default())?;
        if !dir.read_link_contents(name).is_ok_and(|target| target == *real) {
            tree.remove(name)?;
            dir.symlink_contents(real, name)?;
        }
    }
    Ok(())
}
