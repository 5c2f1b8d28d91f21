//! The benchmark: whole agbox commands, each timed in turn with a baseline. `bench.sh` starts it,
//! and `docs/performance.md` gives the method.

mod commands;
mod engine;
mod generate;
mod history;
mod home;
mod launch;
mod measure;
mod memory;
mod proxy;
#[allow(unused, reason = "the stand-in uses the rest")]
#[path = "../stand-in/store/mod.rs"]
mod store;
mod streams;
mod table;

use std::cell::OnceCell;
use std::process::ExitCode;

use anyhow::{Context, Result};
use camino::Utf8PathBuf;
use clap::{Parser, ValueEnum};

use engine::Engine;
use generate::Size;
use home::Home;
use table::Row;

#[derive(Parser)]
#[command(name = "oracle-tests/bench.sh")]
struct Arguments {
    /// Which rows to measure [default: all]
    groups: Vec<Group>,
    /// An empty directory for the homes
    #[arg(long, hide = true)]
    dir: Option<Utf8PathBuf>,
    /// The stand-in for agy
    #[arg(long, hide = true)]
    agy: Option<Utf8PathBuf>,
    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Group {
    Native,
    Docker,
    Podman,
    FirstLaunch,
    Scan,
    Streams,
    Proxy,
    History,
    Commands,
    Memory,
}

impl Group {
    fn measure(self, bench: &Bench) -> Result<Vec<Row>> {
        match self {
            Self::Native => launch::native(bench),
            Self::Docker => launch::docker(bench),
            Self::Podman => launch::podman(bench),
            Self::FirstLaunch => launch::first(bench),
            Self::Scan => launch::scan(bench),
            Self::Streams => streams::measure(bench),
            Self::Proxy => proxy::measure(bench),
            Self::History => history::measure(bench),
            Self::Commands => commands::measure(bench),
            Self::Memory => memory::measure(bench),
        }
    }
}

/// What the groups share. Each thing is made when it is first needed.
struct Bench {
    dir: Utf8PathBuf,
    agy: Utf8PathBuf,
    homes: [OnceCell<Home>; 2],
    docker: OnceCell<Engine>,
}

impl Bench {
    fn home(&self, size: Size) -> Result<&Home> {
        once(&self.homes[size as usize], || {
            let home = self.empty_home(size.name())?;
            generate::fill(&home, size)?;
            Ok(home)
        })
    }

    fn empty_home(&self, name: &str) -> Result<Home> {
        Home::create(&self.dir.join(name), &self.agy)
    }

    fn docker(&self) -> Result<&Engine> {
        once(&self.docker, || Engine::docker(self.home(Size::Usual)?))
    }
}

fn once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(made) = cell.get() {
        return Ok(made);
    }
    make().map(|made| cell.get_or_init(|| made))
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    // `cargo test --all-targets` starts this too, without the flag.
    if !arguments.bench {
        return Ok(ExitCode::SUCCESS);
    }
    let (dir, agy) = arguments.dir.zip(arguments.agy).context("run oracle-tests/bench.sh")?;
    let dir = dir.canonicalize_utf8()?;
    let bench = Bench { dir, agy, homes: Default::default(), docker: OnceCell::new() };

    let chosen = arguments.groups.as_slice();
    let mut all_met = true;
    table::print_head();
    for group in if chosen.is_empty() { Group::value_variants() } else { chosen } {
        for row in group.measure(&bench).with_context(|| format!("cannot measure {group:?}"))? {
            row.print();
            all_met &= row.is_met();
        }
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
