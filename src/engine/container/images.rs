//! Getting images into an engine: pulling, building, and importing the empty root.

use std::collections::HashMap;
use std::io::{Read, Seek, Write};

use anyhow::{Context, Result};
use bollard::query_parameters::{BuildImageOptions, CreateImageOptions, InspectImageOptions};
use bytes::Bytes;
use camino::Utf8Path;
use futures_util::TryStreamExt;
use tar::{Builder, EntryType, Header};

use super::{Client, has_status, plain};
use crate::engine::layout::Layout;
use crate::engine::signals;
use crate::error::Hint;
use crate::ui::Ui;

const ROOT_REPOSITORY: &str = "localhost/agbox-root";
const DOCKERFILE_NAME: &str = ".agbox.Dockerfile";

/// The image beneath the host's system holds only its top-level links, and is named after them.
pub(super) fn root_image_name(layout: &Layout) -> String {
    let links: String = layout.links.iter().map(|(name, to)| format!("{name}\0{to}\0")).collect();
    format!("{ROOT_REPOSITORY}:{:016x}", xxhash_rust::xxh3::xxh3_64(links.as_bytes()))
}

impl Client {
    pub fn has_image(&self, name: &str) -> Result<bool> {
        let found = self.runtime.block_on(self.finds_image(name));
        found.with_context(|| format!("cannot look for image {name}"))
    }

    pub(super) async fn finds_image(&self, name: &str) -> Result<bool> {
        match self.api.inspect_image(name, None::<InspectImageOptions>).await {
            Err(error) if has_status(&error, 404) => Ok(false),
            found => found.map(|_| true).map_err(plain),
        }
    }

    pub(super) async fn import_root(&self, layout: &Layout) -> Result<()> {
        let mut archive = Builder::new(Vec::new());
        archive.append_data(&mut header(EntryType::Directory, 0), "etc", std::io::empty())?;
        for (name, target) in &layout.links {
            archive.append_link(&mut header(EntryType::Symlink, 0), name, target)?;
        }
        let options = CreateImageOptions {
            from_src: Some("-".to_owned()),
            repo: Some(root_image_name(layout)),
            ..Default::default()
        };
        let body = bollard::body_full(archive.into_inner()?.into());
        let import = self.api.create_image(Some(options), Some(body), None);
        import.try_for_each(async |_| Ok(())).await.context("cannot import the empty root image")
    }

    pub(super) async fn pull(&self, name: &str, ui: Ui) -> Result<()> {
        let options = CreateImageOptions { from_image: Some(with_tag(name)), ..Default::default() };
        ui.note(format!("pulling {name}"));
        let bar = ui.progress("pulling", 1);
        let mut layers = HashMap::new();
        let pull = self.api.create_image(Some(options), None, None).try_for_each(|update| {
            let progress = update.progress_detail.and_then(|done| done.current.zip(done.total));
            if let (Some("Downloading"), Some(progress)) = (update.status.as_deref(), progress) {
                layers.insert(update.id, progress);
                bar.set_length(layers.values().map(|(_, total)| total.unsigned_abs()).sum());
                bar.set_position(layers.values().map(|(done, _)| done.unsigned_abs()).sum());
            }
            std::future::ready(Ok(()))
        });
        let pulled = pull.await;
        bar.finish_and_clear();
        let program = self.facts.flavor.to_string().to_lowercase();
        pulled.map_err(plain).with_context(|| format!("cannot pull {name}")).hint(format!(
            "check the name; if the registry needs a login, run `{program} pull` on it first"
        ))
    }

    pub fn build_image(
        &self,
        tag: &str,
        dockerfile: &str,
        context: Option<&Utf8Path>,
        ui: Ui,
    ) -> Result<()> {
        let mut archive =
            pack_context(dockerfile, context).context("cannot pack the build context")?;
        let chunks = std::iter::from_fn(move || {
            let mut chunk = Vec::new();
            let read = Read::by_ref(&mut archive).take(1 << 16).read_to_end(&mut chunk);
            read.map(|length| (length > 0).then(|| Bytes::from(chunk))).transpose()
        });
        let options = BuildImageOptions {
            dockerfile: DOCKERFILE_NAME.to_owned(),
            t: Some(tag.to_owned()),
            rm: true,
            forcerm: true,
            ..Default::default()
        };
        let body = bollard::body_try_stream(futures_util::stream::iter(chunks));
        let build = async {
            let mut updates = std::pin::pin!(self.api.build_image(options, None, Some(body)));
            while let Some(update) = updates.try_next().await? {
                if let Some(message) = update.error_detail.and_then(|detail| detail.message) {
                    anyhow::bail!(message);
                }
                let text = without_colors(&update.stream.unwrap_or_default());
                text.lines().filter(|line| !line.trim().is_empty()).for_each(|line| ui.note(line));
            }
            Ok(())
        };
        let built = self.runtime.block_on(signals::interruptible(build));
        built.map_err(plain).with_context(|| format!("cannot build {tag}"))
    }
}

/// Docker paints what a step writes to stderr.
fn without_colors(text: &str) -> String {
    text.replace("\x1b[91m", "").replace("\x1b[0m", "")
}

/// Without a tag, the API pulls every tag of a repository.
fn with_tag(name: &str) -> String {
    let last = name.rsplit('/').next().unwrap_or(name);
    if last.contains([':', '@']) { name.to_owned() } else { format!("{name}:latest") }
}

fn header(kind: EntryType, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

fn pack_context(dockerfile: &str, context: Option<&Utf8Path>) -> Result<std::fs::File> {
    let mut archive = Builder::new(tempfile::tempfile()?);
    archive.follow_symlinks(false);
    archive.sparse(false);
    if let Some(context) = context {
        let ignore = match std::fs::read_to_string(context.join(".dockerignore")) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
            read => read.context("cannot read .dockerignore")?,
        };
        pack_directory(&mut archive, context, context, &Ignore::parse(&ignore))?;
    }
    let mut header = header(EntryType::Regular, dockerfile.len());
    archive.append_data(&mut header, DOCKERFILE_NAME, dockerfile.as_bytes())?;
    let mut file = archive.into_inner()?;
    file.rewind()?;
    Ok(file)
}

fn pack_directory(
    archive: &mut Builder<impl Write>,
    context: &Utf8Path,
    dir: &Utf8Path,
    ignore: &Ignore,
) -> Result<()> {
    for entry in dir.read_dir_utf8().with_context(|| format!("cannot read {dir}"))? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        let name = path.strip_prefix(context)?;
        let wanted = !ignore.excludes(name);
        if wanted && (kind.is_dir() || kind.is_file() || kind.is_symlink()) {
            archive
                .append_path_with_name(path, name)
                .with_context(|| format!("cannot read {path}"))?;
        }
        if kind.is_dir() && (wanted || ignore.has_exceptions()) {
            pack_directory(archive, context, path, ignore)?;
        }
    }
    Ok(())
}

/// The patterns of a `.dockerignore`, each with whether it excludes. Applying it is the client's job.
struct Ignore(Vec<(String, bool)>);

impl Ignore {
    fn parse(text: &str) -> Self {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let patterns =
            lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| {
                let pattern = line.strip_prefix('!').unwrap_or(line).trim();
                (
                    with_plain_stars(pattern.trim_start_matches("./").trim_matches('/')),
                    !line.starts_with('!'),
                )
            });
        Self(patterns.collect())
    }

    fn excludes(&self, path: &Utf8Path) -> bool {
        let covers = |pattern: &str| {
            let mut names = path.ancestors().map(Utf8Path::as_str).filter(|name| !name.is_empty());
            names.any(|name| fast_glob::glob_match(pattern, name))
        };
        self.0.iter().rfind(|(pattern, _)| covers(pattern)).is_some_and(|(_, excludes)| *excludes)
    }

    fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, excludes)| !excludes)
    }
}

/// To Docker, `**` crosses directories also where the rest of a name follows it.
fn with_plain_stars(pattern: &str) -> String {
    let plain = |name: &str| match name.strip_prefix("**").filter(|rest| !rest.is_empty()) {
        Some(rest) => format!("**/*{rest}"),
        None => name.to_owned(),
    };
    pattern.split('/').map(plain).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_names_one_tag() {
        assert_eq!(with_tag("registry.example:5000/a"), "registry.example:5000/a:latest");
        assert_eq!(with_tag("debian:12"), "debian:12");
        assert_eq!(with_tag("debian@sha256:0f"), "debian@sha256:0f");
    }

    #[test]
    fn the_last_matching_ignore_pattern_decides() {
        let ignore = Ignore::parse(
            "\u{feff}.env\r\n\r\n# keys\r\n**/*.key\r\n/build/\r\n**.pem\r\n!build/keep",
        );
        for path in [".env", "a.key", "a/b/c.key", "a.pem", "a/b.pem", "build", "build/x/y"] {
            assert!(ignore.excludes(path.into()), "{path}");
        }
        for path in ["a/.env", "build/keep", "build/keep/x", "builder"] {
            assert!(!ignore.excludes(path.into()), "{path}");
        }
    }
}
