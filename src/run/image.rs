//! Images with a harness in them: the route where the engine cannot use the host's system.

use anyhow::{Context, Result, ensure};
use camino::Utf8Path;

use crate::engine::Engine;
use crate::environment::Environment;
use crate::error::refusal;
use crate::files::read_text;
use crate::manifest::Manifest;
use crate::plan::Subject;
use crate::ui::Ui;

/// What the manifest's install recipe is run on.
pub enum Base<'a> {
    Default,
    Image(&'a str),
    /// Built with its own directory as the context.
    Dockerfile(&'a Utf8Path),
}

pub fn default_tag(manifest: &Manifest) -> String {
    format!("agbox-{}", manifest.name.to_lowercase())
}

pub fn build(
    engine: &Engine,
    manifest: &Manifest,
    base: Base<'_>,
    tag: &str,
    ui: Ui,
) -> Result<()> {
    let lacks = |key: &str, hint: &str| {
        refusal(format!("{} has no `{key}` under [program]", manifest.source.file), hint)
    };
    let recipe = manifest
        .program
        .install
        .as_ref()
        .ok_or_else(|| lacks("install", "add the commands that install the harness"))?;
    let from = |image: &str| {
        ensure!(!image.contains(char::is_whitespace), "`{image}` is not the name of an image");
        Ok(format!("FROM {image}"))
    };
    let (start, context) = match base {
        Base::Default => (
            from(
                manifest
                    .program
                    .base_image
                    .as_ref()
                    .ok_or_else(|| lacks("base_image", "name one with --base"))?,
            )?,
            None,
        ),
        Base::Image(image) => (from(image)?, None),
        Base::Dockerfile(path) => (read_text(path)?, path.parent()),
    };
    let install = serde_json::to_string(&["/bin/sh", "-ec", recipe])?;
    let built = engine.build_image(tag, &format!("{start}\nUSER 0\nRUN {install}\n"), context, ui);
    built.with_context(|| format!("cannot build the image {tag}"))
}

/// Falls back on the harness's own image for an engine in a virtual machine, and offers to build it.
pub(super) fn choose(
    subject: &mut Subject,
    engine: &Engine,
    dry_run: bool,
    env: &Environment,
    ui: Ui,
) -> Result<()> {
    if subject.settings.image.is_some() || engine.runs_host_system() {
        return Ok(());
    }
    let manifest = &subject.harness.manifest;
    let tag = default_tag(manifest);
    if !dry_run && !engine.has_image(&tag)? {
        let need = format!("this engine needs an image with {} in it", manifest.name);
        let agreed = crate::ui::confirm(env, &format!("{need}. Build {tag} now?"));
        ensure!(
            agreed,
            refusal(need, format!("run `agbox build {}`, or name one with --image", manifest.name))
        );
        build(engine, manifest, Base::Default, &tag, ui)?;
    }
    subject.settings.image = Some(tag);
    Ok(())
}
