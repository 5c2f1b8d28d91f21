//! Finds what the harness needs from outside the host's system in order to start.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

use super::workspace::Workspace;
use crate::environment::Environment;
use crate::error::refusal;
use crate::manifest::Harness;

/// A wrapper script is short; more than this is the program itself.
const SCRIPT_BYTES: u64 = 8 << 10;
const MAX_WRAPPERS: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Program {
    /// As it was found on `PATH`.
    pub path: Utf8PathBuf,
    /// Files and package trees to mount at these paths.
    pub needs: BTreeSet<Utf8PathBuf>,
    /// Commands that must be on the box's `PATH`, with the file that each really is.
    pub commands: BTreeMap<String, Utf8PathBuf>,
}

impl Program {
    pub fn find(harness: &Harness, env: &Environment, workspace: &Workspace) -> Result<Self> {
        let command = &harness.manifest.program.command;
        let path = env.find_program(command).ok_or_else(|| {
            let hint = format!(
                "install it, or use an image that has it: `agbox build {}`, then `--image`",
                harness.name()
            );
            refusal(format!("cannot find `{command}` on PATH"), hint)
        })?;
        let mut finder = Finder { env, workspace, program: Self { path, ..Self::default() } };
        finder.add_command(command, MAX_WRAPPERS);
        Ok(finder.program)
    }
}

struct Finder<'a> {
    env: &'a Environment,
    workspace: &'a Workspace,
    program: Program,
}

impl Finder<'_> {
    fn add_command(&mut self, name: &str, depth: usize) {
        if let Some(real) = self.env.find_program(name).and_then(|path| self.add_file(&path, depth))
        {
            self.program.commands.insert(crate::files::split(name).1.to_owned(), real);
        }
    }

    /// Returns where the file really is. What a box can write is never followed further.
    fn add_file(&mut self, path: &Utf8Path, depth: usize) -> Option<Utf8PathBuf> {
        let real = self.workspace.resolve_trusted(path).filter(|_| depth > 0)?;
        if self.workspace.contains(&real) {
            return Some(real);
        }
        self.program.needs.insert(package_tree(&real).unwrap_or(&real).to_owned());
        let mut head = Vec::new();
        std::fs::File::open(&real).ok()?.take(SCRIPT_BYTES).read_to_end(&mut head).ok()?;
        if let Some(script) = head.strip_prefix(b"#!") {
            self.add_script(&String::from_utf8_lossy(script), &real, depth - 1);
        }
        Some(real)
    }

    fn add_script(&mut self, script: &str, real: &Utf8Path, depth: usize) {
        let (first_line, body) = script.split_once('\n').unwrap_or((script, ""));
        let mut words = first_line
            .split_whitespace()
            .filter(|word| !word.starts_with('-') && !word.contains('='));
        let interpreter = match words.next() {
            Some(env) if env.ends_with("/env") => {
                words.next().inspect(|name| self.add_command(name, depth))
            }
            path => path.inspect(|path| self.add_named(Utf8Path::new(path), depth)),
        };
        if !interpreter.is_some_and(|name| name.ends_with("sh")) {
            return;
        }
        // A shell wrapper names the real program by a path of its own, of the home, or beside itself.
        let dir = real.parent().unwrap_or(real).as_str();
        let body = body.replace("$(dirname \"$0\")", dir).replace("$basedir", dir);
        let body = body.replace("${HOME}", "~").replace("$HOME", "~");
        for word in body
            .lines()
            .filter_map(shlex::split)
            .flatten()
            .filter(|word| word.starts_with(['/', '~']))
        {
            let path = self.env.absolute(&word);
            if path
                .metadata()
                .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
            {
                self.add_named(&path, depth);
            }
        }
    }

    /// A program that must work under this very path. An interpreter's library lies beside its `bin`.
    fn add_named(&mut self, path: &Utf8Path, depth: usize) {
        let Some(real) = self.add_file(path, depth) else { return };
        self.program.needs.insert(package_tree(path).unwrap_or(path).to_owned());
        let prefix = real.parent().filter(|dir| dir.ends_with("bin")).and_then(Utf8Path::parent);
        let prefix = prefix
            .filter(|prefix| !super::workspace::resolve(&self.env.user.home).starts_with(prefix));
        self.program
            .needs
            .extend(prefix.map(|prefix| prefix.join("lib")).filter(|lib| lib.is_dir()));
    }
}

/// The outermost `node_modules`, or the Python virtual environment, that a file is in.
fn package_tree(path: &Utf8Path) -> Option<&Utf8Path> {
    let is_tree =
        |dir: &&Utf8Path| dir.ends_with("node_modules") || dir.join("pyvenv.cfg").exists();
    path.ancestors().skip(1).filter(is_tree).last()
}
