//! The rules that relate one line of a manifest to another.

use anyhow::{Result, bail};
use camino::Utf8Path;

use super::harness::{STORE, split_place};
use super::{Manifest, Merge, MergeFormat, Part, PartKind, StorePath};

const VERSION: u32 = 1;

pub(super) fn check(manifest: &Manifest) -> Result<()> {
    if manifest.version != VERSION {
        bail!("{}: this agbox reads manifests of version {VERSION}", manifest.locate("version"));
    }
    if !manifest.roots.contains_key(STORE) {
        bail!("{}: [roots] needs `store`", manifest.locate("[roots]"));
    }
    if !manifest.parts.iter().any(|part| part.main) {
        bail!("{}: one [[mount]] needs `main = true`", manifest.locate("[[mount]]"));
    }
    let roots = manifest.roots.values().flatten().map(|root| root.template());
    let indexes = manifest.oracle.iter().flat_map(|recipe| &recipe.indexes);
    let faults = roots
        .map(|root| (root, root_fault(root)))
        .chain(manifest.parts.iter().map(|part| (part.path.as_str(), part_fault(manifest, part))))
        .chain(manifest.merges.iter().map(|merge| (merge.path.as_str(), merge_fault(merge))))
        .chain(places(manifest).map(|place| (place, place_fault(manifest, place))))
        .chain(
            unmountable(manifest)
                .map(|(place, class)| (place, cover_fault(manifest, place, class))),
        );
    for (value, fault) in
        faults.chain(indexes.map(|path| (path.as_str(), index_fault(manifest, path))))
    {
        if let Some(fault) = fault {
            bail!("{}: `{value}` {fault}", manifest.locate_value(value));
        }
    }
    Ok(())
}

fn root_fault(root: &str) -> Option<String> {
    let anchored = root.starts_with(['~', '$', '/']);
    (!anchored).then(|| "must start with `~`, `/` or a $VARIABLE".to_owned())
}

fn part_fault(manifest: &Manifest, part: &Part) -> Option<String> {
    let fault = if part.main && !part.path.has_id() {
        "is a main file, so it needs {id} or {uuid}"
    } else if part.main && part.kind == PartKind::Directory {
        "is a directory and cannot be a main file"
    } else if part.path.has_slug() && manifest.conversation.slug.is_none() {
        "has a slug, so [conversation] needs `slug`"
    } else if part.reference.is_some() != part.path.has_key() {
        "needs both {key} and `reference`, or neither"
    } else if (part.append_only || !part.grants.is_empty()) && part.kind != PartKind::Jsonl {
        "is marked as a log, so it needs `kind = \"jsonl\"`"
    } else {
        return None;
    };
    Some(fault.to_owned())
}

fn merge_fault(merge: &Merge) -> Option<String> {
    let fault = if merge.workspace.is_none() && merge.conversation.is_none() {
        "needs `workspace` or `conversation`, to tell whose a record is"
    } else if merge.table.is_some() != (merge.format == MergeFormat::Sqlite) {
        "needs both `format = \"sqlite\"` and `table`, or neither"
    } else {
        return None;
    };
    Some(fault.to_owned())
}

fn index_fault(manifest: &Manifest, path: &str) -> Option<String> {
    let names = |merge: &Merge| merge.path.as_str() == path && merge.conversation.is_some();
    let fault = "is one of the oracle's `indexes`, so it must be a [[merge]] with `conversation`";
    (!manifest.merges.iter().any(names)).then(|| fault.to_owned())
}

fn places(manifest: &Manifest) -> impl Iterator<Item = &str> {
    let seeds = manifest.seeds.iter().map(|seed| &seed.path);
    let local = &manifest.local;
    (manifest.configs.iter().flat_map(|config| &config.paths))
        .chain(&manifest.auth.files)
        .chain(manifest.knowledge.iter().map(|knowledge| &knowledge.path))
        .chain(manifest.oracle.iter().flat_map(|recipe| recipe.places()))
        .chain(local.keep.iter().chain(&local.derived).chain(&local.ignore))
        .map(String::as_str)
        .chain(seeds.map(|path| path.strip_prefix("/etc/").unwrap_or(path)))
}

fn place_fault(manifest: &Manifest, place: &str) -> Option<String> {
    let (root, rest) = split_place(place);
    if root != "~" && !manifest.roots.contains_key(root) {
        return Some(format!("names the root `{root}`, which [roots] does not have"));
    }
    let leaves = StorePath::try_from(rest.to_owned()).is_err();
    leaves.then(|| "leaves the store: write a path without `..` below `~` or a root".to_owned())
}

/// Paths that a box must never write through to the host, with their class.
fn unmountable(manifest: &Manifest) -> impl Iterator<Item = (&str, &'static str)> {
    let configs = manifest.configs.iter().flat_map(|config| &config.paths);
    (manifest.auth.files.iter().map(|file| (file.as_str(), "an auth file")))
        .chain(manifest.merges.iter().map(|merge| (merge.path.as_str(), "a merged file")))
        .chain(configs.map(|path| (path.as_str(), "a config file")))
}

fn cover_fault(manifest: &Manifest, place: &str, class: &str) -> Option<String> {
    // Another root can be the store under a second name, so compare with each of its spellings.
    let (root, rest) = split_place(place);
    let spellings = |root: &str| match manifest.roots.get(root) {
        Some(candidates) => candidates.iter().map(|one| one.template()).collect(),
        None => vec!["~"],
    };
    let covers = |part: &&Part| {
        spellings(root).iter().any(|base| {
            let path = Utf8Path::new(base).join(rest);
            let under = |store: &&str| path.starts_with(Utf8Path::new(store).join(part.path.top()));
            spellings(STORE).iter().any(under)
        })
    };
    let mount = manifest.parts.iter().find(covers)?.path.as_str();
    Some(format!(
        "is {class}, but the mount `{mount}` ({}) covers it",
        manifest.locate_value(mount)
    ))
}

#[cfg(test)]
mod tests {
    use crate::environment::Environment;
    use crate::error::one_line;
    use crate::manifest::{Library, Manifest, Source};

    const SMALL: &str = r#"version = 1
[program]
command = "toy"
[roots]
store = ["~/.toy"]
[[mount]]
path = "chats/{id}.jsonl"
main = true
"#;

    fn error_with(extra: &str) -> String {
        let source =
            Source { file: "toy.toml".into(), text: format!("{SMALL}{extra}"), built_in: false };
        one_line(&Manifest::parse("toy", source).unwrap_err())
    }

    #[test]
    fn every_built_in_manifest_is_found_and_one_is_the_default() {
        let library = Library::open(&Environment::for_test("/nowhere".into(), "/".into())).unwrap();
        for name in library.names() {
            assert_eq!(library.find(Some(name)).unwrap().name, name);
        }
        assert!(library.find(None).unwrap().default);
    }

    #[test]
    fn a_fault_names_file_line_and_cause() {
        let cases = [
            ("colour = 1", "toy.toml:9: unknown field `colour`"),
            ("[[mount]]\npath = \"../x/{id}\"", "toy.toml:10: `../x/{id}` leaves the store"),
            ("[auth]\nfiles = [\"../token\"]", "toy.toml:10: `../token` leaves the store"),
            (
                "[auth]\nfiles = [\"chats/t\"]",
                "toy.toml:10: `chats/t` is an auth file, but the mount",
            ),
            (
                "[auth]\nfiles = [\"~/.toy/chats/t\"]",
                "toy.toml:10: `~/.toy/chats/t` is an auth file",
            ),
            (
                "[[merge]]\npath = \"chats/log\"\nformat = \"jsonl\"\nworkspace = \"cwd\"",
                "toy.toml:10: `chats/log` is a merged file",
            ),
        ];
        for (extra, expected) in cases {
            let message = error_with(extra);
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
