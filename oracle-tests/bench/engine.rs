//! The baselines that go through the `docker` and `podman` commands.

use std::process::Command;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

use crate::home::{Home, remove_if_there};
use crate::measure::run;

/// An engine with an image that, like agbox's own, holds only links into the host's `/usr`.
pub struct Engine {
    pub name: &'static str,
    home: Home,
    image: String,
    /// What every container of that image needs.
    options: Vec<String>,
}

impl Engine {
    pub fn docker(home: &Home) -> Result<Self> {
        Self::new("docker", home, &[])
    }

    /// Podman's default limits exceed what a nested machine may grant.
    pub fn podman(home: &Home) -> Result<Self> {
        Self::new("podman", home, &["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"])
    }

    fn new(name: &'static str, home: &Home, options: &[&str]) -> Result<Self> {
        let mut options: Vec<_> = options.iter().map(|&option| option.to_owned()).collect();
        let archive = home.temp.join("root.tar");
        let mut root = tar::Builder::new(std::fs::File::create(&archive)?);
        root.follow_symlinks(false);
        for dir in ["/usr", "/bin", "/lib", "/lib64"].map(Utf8Path::new) {
            if dir.is_symlink() {
                root.append_path_with_name(dir, dir.strip_prefix("/")?)?;
            } else if dir.is_dir() {
                options.push(format!("--volume={dir}:{dir}:ro"));
            }
        }
        root.finish()?;
        let image = format!("localhost/agbox-bench:{}", std::process::id());
        run(home.command(name).args(["import", archive.as_str(), &image]))?;
        Ok(Self { name, home: home.clone(), image, options })
    }

    /// `run --rm` with no network, which starts sooner than the default.
    pub fn run(&self, options: &[String], command: &[&str]) -> Command {
        let mut run = self.home.command(self.name);
        run.args(["run", "--rm", "--network=none"]);
        run.args(&self.options).args(options).arg(&self.image).args(command);
        run
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Err(error) = run(self.home.command(self.name).args(["rmi", &self.image])) {
            eprintln!("{error:#}");
        }
    }
}

/// The options that give a container the user, directory and mounts that `--dry-run` prints. Its
/// home is a copy of the box's, so that neither side works on the other's conversations.
pub struct SameMounts {
    pub options: Vec<String>,
    pub home: Utf8PathBuf,
}

impl SameMounts {
    pub fn as_agbox(home: &Home) -> Result<Self> {
        run(&mut home.agbox("shell --engine native -- true"))?;
        let copy = home.temp.join("baseline-home");
        remove_if_there(&copy)?;
        let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let mut options = vec![
            format!("--user={uid}:{gid}"),
            format!("--workdir={}", home.workspace),
            format!("--env=HOME={}", home.dir),
        ];
        for Mount { mode, target, mut source } in mounts(home)? {
            if target == home.dir {
                run(home.command("cp").args(["-a", source.as_str(), copy.as_str()]))?;
                source.clone_from(&copy);
            } else if !source.exists() {
                // agbox generates it for each run, from the file that it covers.
                source.clone_from(&target);
            }
            options.push(format!("--volume={source}:{target}:{mode}"));
        }
        Ok(Self { options, home: copy })
    }
}

pub struct Mount {
    mode: String,
    pub target: Utf8PathBuf,
    pub source: Utf8PathBuf,
}

pub fn mounts(home: &Home) -> Result<Vec<Mount>> {
    let plan = run(&mut home.agbox("run --engine native --dry-run"))?.stdout;
    let mount = |line: &str| {
        let (mode, paths) = line.strip_prefix("mount ")?.trim_start().split_once(' ')?;
        let (target, source) = paths.split_once(" from ").unwrap_or((paths, paths));
        Some(Mount { mode: mode.to_owned(), target: target.into(), source: source.into() })
    };
    Ok(plan.lines().filter_map(mount).collect())
}
