//! The lists in `data/box.toml`, and finding what their globs name on disk.

use std::sync::LazyLock;

use camino::{Utf8Path, Utf8PathBuf};
use serde::Deserialize;

pub static LISTS: LazyLock<Lists> = LazyLock::new(|| {
    serde_json::from_str(include_str!(concat!(env!("OUT_DIR"), "/box.json")))
        .expect("data/box.toml is sound")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lists {
    pub variables: Vec<String>,
    pub certificates: Vec<String>,
    pub git_settings: Vec<String>,
    pub disposable: Vec<String>,
    pub guarded: Guarded,
    #[serde(rename = "toolchain")]
    pub toolchains: Vec<Toolchain>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Guarded {
    pub project: Vec<String>,
    pub git: Vec<String>,
    pub git_redirects: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Toolchain {
    pub root: String,
    pub variable: Option<String>,
    pub paths: Vec<String>,
    #[serde(default)]
    pub hide: Vec<String>,
}

pub fn matches_any(globs: &[String], text: &str) -> bool {
    globs.iter().any(|glob| fast_glob::glob_match(glob, text))
}

/// The existing paths below `root` that the globs name, dangling links included.
pub fn expand(root: &Utf8Path, globs: &[String]) -> Vec<Utf8PathBuf> {
    let step = |dirs: Vec<Utf8PathBuf>, name: &str| -> Vec<Utf8PathBuf> {
        if !name.contains(['*', '{']) {
            let paths =
                dirs.iter().map(|dir| dir.iter().chain((name != ".").then_some(name)).collect());
            return paths.filter(|path: &Utf8PathBuf| path.symlink_metadata().is_ok()).collect();
        }
        let entries =
            dirs.iter().flat_map(|dir| dir.read_dir_utf8().into_iter().flatten().flatten());
        entries
            .filter(|entry| fast_glob::glob_match(name, entry.file_name()))
            .map(|entry| entry.into_path())
            .collect()
    };
    globs.iter().flat_map(|glob| glob.split('/').fold(vec![root.to_owned()], step)).collect()
}
