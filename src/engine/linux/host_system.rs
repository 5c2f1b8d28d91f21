//! The host's own system as a box's root: its programs, and the parts of `/etc` that they need.

use std::os::unix::fs::PermissionsExt;
use std::sync::LazyLock;
use std::{fs, io};

use anyhow::{Result, bail};
use camino::{Utf8Path, Utf8PathBuf};

use crate::engine::etc::{Entry, Etc};
use crate::engine::layout::Layout;
use crate::engine::{BoxSpec, NetworkMode};

/// Where programs live. On most systems several of these are links into `/usr`.
const SYSTEM_DIRS: &[&str] = &[
    "/usr",
    "/opt",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/usr/local",
    "/nix/store",
    "/var/lib/ca-certificates",
];

/// What a box gets of `/etc`; `*` stands for part of one name. Nothing that can hold a credential
/// belongs here, which rules out the settings of git, pip, npm, Maven and ssh.
const ETC_PARTS: &[&str] = &[
    // The loader, and the links that choose between programs.
    "ld.so.cache",
    "ld-musl-*.path",
    "alternatives",
    // Certificates, and never the `private` directories beside them.
    "ssl/certs",
    "ssl/cert.pem",
    "ssl/ca-bundle.pem",
    "ssl/openssl.cnf",
    "ca-certificates/extracted",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/certs",
    "pki/tls/cert.pem",
    "pki/tls/openssl.cnf",
    "crypto-policies",
    "ssh/ssh_known_hosts",
    // Facts about the system.
    "os-release",
    "debian_version",
    "localtime",
    "timezone",
    "locale.conf",
    "services",
    "protocols",
    "mime.types",
    "inputrc",
    // Toolchains.
    "fonts",
    "java",
    "java-*",
    "java*-openjdk",
    "maven/m2.conf",
    "maven/logging",
    "python3.*",
    "php/*/cli",
    "php/*/mods-available",
    "R",
    "mono",
    "dotnet",
    "clang",
    "texmf",
];

/// Each system directory that exists, with where it really is.
static SYSTEM: LazyLock<Vec<(&Utf8Path, Utf8PathBuf)>> = LazyLock::new(|| {
    let dirs = SYSTEM_DIRS.iter().map(Utf8Path::new);
    dirs.filter_map(|dir| Some((dir, dir.canonicalize_utf8().ok()?))).collect()
});

/// Directories are mounted. Files are copied, which costs an engine far less than a mount.
enum Part {
    Mounted(Utf8PathBuf),
    Copied(Entry),
}

static ETC: LazyLock<Vec<(Utf8PathBuf, io::Result<Part>)>> = LazyLock::new(|| {
    let read = |path: Utf8PathBuf| read_part(&path).transpose().map(|part| (path, part));
    chosen_parts("/etc".into()).into_iter().filter_map(read).collect()
});

fn in_system_dir(path: &Utf8Path) -> bool {
    SYSTEM.iter().any(|(dir, real)| path.starts_with(dir) || path.starts_with(real))
}

pub fn covers(path: &Utf8Path) -> bool {
    let in_etc_part = |rest: &Utf8Path| {
        let is_part = |name: &str| ETC_PARTS.iter().any(|part| fast_glob::glob_match(part, name));
        rest.ancestors().any(|name| is_part(name.as_str()))
    };
    in_system_dir(path) || path.strip_prefix("/etc").is_ok_and(in_etc_part)
}

/// Adds the system to `layout`, and the chosen parts of the host's `/etc` to both.
pub fn bring(spec: &BoxSpec, etc: &mut Etc, layout: &mut Layout) -> Result<()> {
    layout.temporary = vec!["/tmp", "/var/tmp"];
    for (dir, real) in SYSTEM.iter() {
        layout.add_read_only(real, real);
        if dir != real && dir.parent() == Some("/".into()) {
            layout.links.insert(dir.as_str()[1..].to_owned(), real.as_str()[1..].into());
        }
    }

    // Engines mount their own over these three, so each must exist.
    for name in ["hosts", "resolv.conf", "hostname"] {
        let of_host = spec.network.mode == NetworkMode::Host;
        let content = of_host.then(|| fs::read(format!("/etc/{name}")).ok()).flatten();
        etc.add(name, Entry::File(content.unwrap_or_default().into()));
    }
    etc.add("nsswitch.conf", Entry::File("passwd: files\ngroup: files\nhosts: files dns\n".into()));
    for (path, part) in ETC.iter() {
        let name = path.strip_prefix("/etc")?;
        match part {
            Ok(Part::Copied(entry)) => etc.add(name, entry.clone()),
            Ok(Part::Mounted(real)) => layout.add_read_only(real, path),
            Err(error) => bail!("cannot bring {path} into the box: {error}"),
        }
    }
    Ok(())
}

/// Starts to read what [`bring`] needs, which depends on no plan.
pub fn read_ahead() {
    rayon::spawn(|| _ = LazyLock::force(&ETC));
}

/// The paths beneath `etc` that [`ETC_PARTS`] names and that exist.
fn chosen_parts(etc: &Utf8Path) -> Vec<Utf8PathBuf> {
    let list = |dir: &Utf8Path| -> Vec<String> {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    };
    let top = list(etc);
    let expand = |dir: &Utf8Path, pattern: &str| -> Vec<Utf8PathBuf> {
        let Some((prefix, _)) = pattern.split_once('*') else { return vec![dir.join(pattern)] };
        let names = if dir == etc { &top } else { &list(dir) };
        let names = names.iter().filter(|name| name.starts_with(prefix));
        names
            .filter(|name| fast_glob::glob_match(pattern, name))
            .map(|name| dir.join(name))
            .collect()
    };
    let found = ETC_PARTS.iter().flat_map(|part| {
        part.split('/').fold(vec![etc.to_owned()], |dirs, pattern| {
            dirs.iter().flat_map(|dir| expand(dir, pattern)).collect()
        })
    });
    let mut found: Vec<_> = found.filter(|path| path.exists()).collect();
    found.sort();
    found.dedup();
    found
}

fn read_part(path: &Utf8Path) -> io::Result<Option<Part>> {
    let Ok(real) = path.canonicalize_utf8() else { return Ok(None) };
    let metadata = real.metadata()?;
    let is_public = metadata.permissions().mode() & 0o004 != 0;
    Ok(if in_system_dir(&real) {
        // Programs learn the time zone's name from where `localtime` points.
        Some(Part::Copied(Entry::Link(real)))
    } else if is_public && metadata.is_dir() {
        Some(Part::Mounted(real))
    } else if is_public && metadata.is_file() {
        Some(Part::Copied(Entry::File(fs::read(real)?.into())))
    } else {
        None
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_and_certificates_are_covered_and_secrets_are_not() {
        for path in ["/usr/bin/env", "/bin/sh", "/etc/alternatives/cc", "/etc/ssl/certs/a.pem"] {
            assert!(covers(path.into()), "{path}");
        }
        let secrets = "shadow gitconfig ssl/private/a.key pki/tls/private/a.key ssh/ssh_host_rsa_key \
                       pip.conf npmrc maven/settings.xml environment machine-id";
        for path in secrets.split(' ').map(|name| format!("/etc/{name}")) {
            assert!(!covers(path.as_str().into()), "{path}");
        }
        assert!(!covers("/etc".into()) && !covers("/usrx".into()) && !covers("/home/a".into()));
    }

    #[test]
    fn patterns_find_versioned_directories() {
        let dir = tempfile::tempdir().unwrap();
        let etc = Utf8Path::from_path(dir.path()).unwrap();
        for path in ["java-17-openjdk", "php/8.2/cli", "php/8.2/fpm", "ssl/certs", "ssl/private"] {
            fs::create_dir_all(etc.join(path)).unwrap();
        }
        let expected = ["java-17-openjdk", "php/8.2/cli", "ssl/certs"].map(|path| etc.join(path));
        assert_eq!(chosen_parts(etc), expected);
    }
}
