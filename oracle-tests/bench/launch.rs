//! Whole runs on each engine, a workspace's first launch, and the scan of who owns what.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, OpenFlags};

use crate::Bench;
use crate::engine::{Engine, SameMounts, mounts};
use crate::generate::Size;
use crate::home::{Home, remove_if_there};
use crate::measure::{flush_disks, in_turn, run};
use crate::store::Store;
use crate::table::Row;

/// The stand-in types one prompt into a new conversation, and deletes no old one.
pub const ONE_CONVERSATION: &str = "--stand-in=limit=1000000 --stand-in=type=Hello";
const BARE: &str = "`docker run` of `true`";

pub fn native(bench: &Bench) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (size, goal) in Size::ALL.into_iter().zip([0.1, 0.2]) {
        let (home, docker) = (bench.home(size)?, bench.docker()?);
        let times = in_turn(21, || Ok([converse(home, "native")?, bare(docker)?]))?;
        rows.push(Row::ratio(&format!("`run` on native, {}", size.name()), times, BARE, goal));
    }
    Ok(rows)
}

pub fn docker(bench: &Bench) -> Result<Vec<Row>> {
    let docker = bench.docker()?;
    let mut rows = against_same_mounts(bench, docker, "Docker")?;

    let home = bench.home(Size::Usual)?;
    let options = SameMounts::as_agbox(home)?.options;
    let baseline = || version(&mut docker.run(&options, &[home.agy().as_str(), "--version"]));
    let times = in_turn(11, || Ok([do_nothing(home, "docker")?, baseline()?]))?;
    rows.push(Row::ratio("No-op `run` on Docker, usual", times, "`docker run`, same mounts", 1.0));

    let home = bench.home(Size::Large)?;
    let times = in_turn(11, || Ok([do_nothing(home, "docker")?, bare(docker)?]))?;
    rows.push(Row::ratio("No-op `run` on Docker, large", times, BARE, 1.1));
    Ok(rows)
}

pub fn podman(bench: &Bench) -> Result<Vec<Row>> {
    against_same_mounts(bench, &Engine::podman(bench.home(Size::Usual)?)?, "Podman")
}

fn against_same_mounts(bench: &Bench, engine: &Engine, title: &str) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (size, goal) in Size::ALL.into_iter().zip([1.0, 1.1]) {
        let home = bench.home(size)?;
        let (same, agy) = (SameMounts::as_agbox(home)?, home.agy());
        let command: Vec<_> =
            [agy.as_str()].into_iter().chain(ONE_CONVERSATION.split(' ')).collect();
        let store = Store::in_home(&same.home);
        let baseline = || adding_a_conversation(&store, &mut engine.run(&same.options, &command));
        let times = in_turn(11, || Ok([converse(home, engine.name)?, baseline()?]))?;
        let what = format!("`run` on {title}, {}", size.name());
        rows.push(Row::ratio(&what, times, &format!("`{} run`, same mounts", engine.name), goal));
    }
    Ok(rows)
}

/// What a launch into a new box home takes beyond the next one, against copying the same files.
pub fn first(bench: &Bench) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (size, rounds) in Size::ALL.into_iter().zip([15, 7]) {
        let home = bench.home(size)?;
        let own = mounts(home)?.into_iter().find(|mount| mount.target == home.dir);
        let boxed = Store::in_home(&own.context("the plan mounts no home")?.source);
        do_nothing(home, "native")?;
        let ids = boxed.ids()?;
        ensure!(ids.len() >= size.own_conversations(), "the box has {} conversations", ids.len());
        let paths = |id| {
            [
                format!("conversations/{id}.db"),
                format!("brain/{id}"),
                format!("annotations/{id}.pbtxt"),
            ]
        };
        let copy = home.temp.join("copy");
        let mut cp = home.command("cp");
        cp.current_dir(&home.store.root).args(["-a", "--parents"]);
        cp.args(ids.iter().flat_map(paths)).arg(&copy);

        let [first, repeat, copying] = in_turn(rounds, || {
            remove_if_there(&home.state().join("boxes"))?;
            flush_disks();
            let first = do_nothing(home, "native")?;
            ensure!(boxed.ids()? == ids, "the first launch left conversations out");
            let repeat = do_nothing(home, "native")?;
            remove_if_there(&copy)?;
            fs::create_dir(&copy)?;
            flush_disks();
            Ok([first, repeat, run(&mut cp)?.time])
        })?;
        let what = format!("First launch less a repeat, {}", size.name());
        rows.push(Row::ratio(&what, [first.saturating_sub(repeat), copying], "`cp -a`", 1.5));
    }
    Ok(rows)
}

/// The same for a launch that knows no owners, in a workspace with nothing to copy.
pub fn scan(bench: &Bench) -> Result<Vec<Row>> {
    let home = bench.home(Size::Large)?.with_workspace("empty")?;
    let (memory, ids) = (home.state().join("stores"), home.store.ids()?);
    let [first, repeat, reading] = in_turn(5, || {
        remove_if_there(&memory)?;
        let first = do_nothing(&home, "native")?;
        let owned = run(home.command("grep").args(["-rhF", home.dir.as_str(), memory.as_str()]))?;
        ensure!(owned.stdout.lines().count() == ids.len(), "the scan missed some owners");
        Ok([first, do_nothing(&home, "native")?, read_every_owner(&home.store, &ids)?])
    })?;
    let times = [first.saturating_sub(repeat), reading];
    Ok(vec![Row::ratio("Scan of owners, large", times, "reading each row", 2.0)])
}

/// As cheaply as SQLite can: `immutable` spares it the locks and the write-ahead log.
fn read_every_owner(store: &Store, ids: &[String]) -> Result<Duration> {
    let query = format!("SELECT data FROM {} WHERE id = 'main'", store.metadata_table);
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let start = Instant::now();
    for id in ids {
        let uri = format!("file:{}?immutable=1", store.database(id));
        Connection::open_with_flags(uri, flags)?
            .query_row(&query, [], |row| row.get::<_, Vec<u8>>(0))?;
    }
    Ok(start.elapsed())
}

fn converse(home: &Home, engine: &str) -> Result<Duration> {
    let mut agbox = home.agbox(&format!("run --engine {engine} -- {ONE_CONVERSATION}"));
    adding_a_conversation(&home.store, &mut agbox)
}

/// Times a command that has to leave one more conversation and prompt in `store`.
pub fn adding_a_conversation(store: &Store, command: &mut Command) -> Result<Duration> {
    let contents = || anyhow::Ok((store.ids()?.len(), store.prompt_log().metadata()?.len()));
    let before = contents()?;
    let ran = run(command)?;
    let after = contents()?;
    ensure!(
        after.0 == before.0 + 1 && after.1 > before.1,
        "history did not arrive: {}",
        ran.stderr
    );
    Ok(ran.time)
}

pub fn do_nothing(home: &Home, engine: &str) -> Result<Duration> {
    version(&mut home.agbox(&format!("run --engine {engine} -- --version")))
}

fn version(command: &mut Command) -> Result<Duration> {
    run(command)?.saying("stand-in")
}

fn bare(docker: &Engine) -> Result<Duration> {
    Ok(run(&mut docker.run(&[], &["/bin/true"]))?.time)
}
