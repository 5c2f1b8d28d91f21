//! Knowledge items: the sources as a harness's memory holds them, and which of them a box may read.

use anyhow::{Context, Result};
use camino::Utf8PathBuf;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::Desk;
use super::desk::{PRIVATE, put};
use super::sources::{Source, project};
use crate::error::refusal;
use crate::files::{Tree, create_private_dir, entries, found, without_bom};
use crate::history::one_line;
use crate::manifest::transcript::Knowledge;
use crate::manifest::{Harness, Library};
use crate::store::STAGING_PREFIX;

const GENERATOR: &str = "agbox";
const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_SUMMARY_CHARS: usize = 240;
const MAX_NAME_CHARS: usize = 40;

#[derive(Debug, Serialize)]
pub struct Item {
    pub name: String,
    pub title: String,
    pub summary: String,
    pub directory: Utf8PathBuf,
    pub content: Utf8PathBuf,
    /// agbox made it.
    pub generated: bool,
    /// This workspace's boxes get it.
    pub readable: bool,
}

/// The directory of items, which the first manifest with `[knowledge]` names for every harness.
struct Shelf {
    root: Utf8PathBuf,
    tree: Tree,
    layout: Knowledge,
}

impl Shelf {
    fn find(desk: &Desk<'_>) -> Result<Option<Self>> {
        let library = Library::open(desk.env)?;
        let mut manifests = library.names().filter_map(|name| library.find(Some(name)).ok());
        let described = manifests.find_map(|one| Some((one.knowledge.clone()?, one)));
        let Some((layout, manifest)) = described else { return Ok(None) };
        let root = Harness::place(manifest, desk.env)?.resolve(&layout.path);
        Ok(Some(Self { tree: Tree::untrusted(&root, ""), root, layout }))
    }

    fn require(desk: &Desk<'_>) -> Result<Self> {
        Self::find(desk)?.ok_or_else(|| {
            refusal("no manifest says where knowledge items go", "run `agbox manifest check`")
        })
    }

    fn metadata(&self, name: &str) -> Option<Value> {
        let path = format!("{name}/{}", self.layout.metadata);
        let bytes = self.tree.read(&path, MAX_FILE_BYTES).ok()??;
        serde_json::from_slice(without_bom(&bytes)).ok().filter(Value::is_object)
    }

    /// Nothing is there but what an interrupted sync can leave.
    fn is_vacant(&self, name: &str) -> bool {
        let is_staged = |name: &str| name.starts_with(STAGING_PREFIX);
        let all_staged = self.tree.dir(name).and_then(|dir| {
            Ok(entries(&dir)?.all(|entry| entry.is_ok_and(|(name, _)| is_staged(&name))))
        });
        found(all_staged).is_ok_and(|all_staged| all_staged != Some(false))
    }

    fn item(&self, desk: &Desk<'_>, name: &str) -> Option<Item> {
        let metadata = self.metadata(name)?;
        let text = |key| one_line(metadata[key].as_str().unwrap_or_default(), MAX_SUMMARY_CHARS);
        let is_from =
            |source| name_of(desk, source) == name && is_made_from(desk, source, &metadata);
        Some(Item {
            name: name.to_owned(),
            title: text("title"),
            summary: text("summary"),
            directory: self.root.join(name),
            content: self.root.join(name).join(self.layout.content.as_str()),
            generated: metadata["generator"] == GENERATOR,
            readable: Source::ALL.into_iter().any(is_from),
        })
    }
}

fn name_of(desk: &Desk<'_>, source: Source) -> String {
    match source {
        Source::Operator => format!("{GENERATOR}-operator-profile"),
        Source::Architecture => {
            let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
            let project: String = project(desk).chars().take(MAX_NAME_CHARS).map(plain).collect();
            format!("{GENERATOR}-architecture-{project}-{}", desk.key())
        }
    }
}

fn workspace_of(desk: &Desk<'_>, source: Source) -> Value {
    json!((source == Source::Architecture).then_some(&desk.workspace.resolved))
}

fn is_made_from(desk: &Desk<'_>, source: Source, metadata: &Value) -> bool {
    metadata["generator"] == GENERATOR && metadata["workspace"] == workspace_of(desk, source)
}

/// The operator's item and this workspace's, as far as they exist.
pub fn readable(desk: &Desk<'_>) -> Result<Vec<Item>> {
    let Some(shelf) = Shelf::find(desk)? else { return Ok(Vec::new()) };
    let items = Source::ALL.map(|source| shelf.item(desk, &name_of(desk, source)));
    Ok(items.into_iter().flatten().filter(|item| item.readable).collect())
}

/// Every item, whoever made it.
pub fn list(desk: &Desk<'_>) -> Result<Vec<Item>> {
    let shelf = Shelf::require(desk)?;
    let names = || -> std::io::Result<Vec<String>> {
        let Some(dir) = found(shelf.tree.dir(""))? else { return Ok(Vec::new()) };
        entries(&dir)?.map(|entry| Ok(entry?.0)).collect()
    };
    let mut names = names().with_context(|| format!("cannot list {}", shelf.root))?;
    names.sort();
    Ok(names.iter().filter_map(|name| shelf.item(desk, name)).collect())
}

/// What a sync would write. It holds the text itself, so that what was shown is what is written.
pub struct Update {
    shelf: Shelf,
    pub changes: Vec<Change>,
}

pub struct Change {
    pub name: String,
    pub source: Utf8PathBuf,
    pub old: String,
    pub new: String,
    metadata: Value,
}

impl Update {
    pub fn plan(desk: &Desk<'_>) -> Result<Self> {
        let shelf = Shelf::require(desk)?;
        let (mut changes, mut has_source) = (Vec::new(), false);
        for source in Source::ALL {
            if let Some(text) = source.read(desk)? {
                has_source = true;
                changes.extend(Change::plan(desk, &shelf, source, text)?);
            }
        }
        if !has_source {
            return Err(refusal(
                "there is nothing to make items from",
                "run `agbox knowledge init`",
            ));
        }
        Ok(Self { shelf, changes })
    }

    pub fn apply(&self) -> Result<()> {
        let Shelf { root, tree, layout } = &self.shelf;
        for Change { name, new, metadata, .. } in &self.changes {
            create_private_dir(root)?;
            // First, as it is what makes the item agbox's own after a crash.
            let metadata = format!("{metadata:#}\n");
            put(tree, &format!("{name}/{}", layout.metadata), metadata.as_bytes(), PRIVATE)?;
            put(tree, &format!("{name}/{}", layout.content), new.as_bytes(), PRIVATE)?;
        }
        Ok(())
    }
}

impl Change {
    fn plan(desk: &Desk<'_>, shelf: &Shelf, source: Source, new: String) -> Result<Option<Self>> {
        let name = name_of(desk, source);
        let earlier = shelf.metadata(&name).filter(|found| is_made_from(desk, source, found));
        if earlier.is_none() && !shelf.is_vacant(&name) {
            let headline = format!("{} was not made by agbox", shelf.root.join(&name));
            return Err(refusal(headline, "rename it and try again; nothing was written"));
        }
        let content = format!("{name}/{}", shelf.layout.content);
        let old = (shelf.tree.read(&content, MAX_FILE_BYTES))
            .with_context(|| format!("cannot read {}", shelf.tree.path(&content)))?;
        if old.as_deref() == Some(new.as_bytes()) {
            return Ok(None);
        }
        let (title, path) = (title(desk, source), source.path(desk));
        let now = json!(Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string());
        let created = earlier.as_ref().and_then(|earlier| earlier.get("created_at"));
        let metadata = json!({
            "title": title,
            "summary": summary(&new).unwrap_or(title.clone()),
            "created_at": created.unwrap_or(&now),
            "updated_at": now,
            "sources": [path],
            "generator": GENERATOR,
            "workspace": workspace_of(desk, source),
        });
        let old = String::from_utf8_lossy(&old.unwrap_or_default()).into_owned();
        Ok(Some(Self { name, source: path, old, new, metadata }))
    }
}

fn title(desk: &Desk<'_>, source: Source) -> String {
    match source {
        Source::Operator => "Operator profile".to_owned(),
        Source::Architecture => format!("Architecture of {}", project(desk)),
    }
}

/// The first paragraph.
fn summary(text: &str) -> Option<String> {
    let is_prose = |line: &&str| !line.trim().is_empty() && !line.starts_with('#');
    let lines: Vec<&str> =
        text.lines().skip_while(|line| !is_prose(line)).take_while(is_prose).collect();
    (!lines.is_empty()).then(|| one_line(&lines.join(" "), MAX_SUMMARY_CHARS))
}
