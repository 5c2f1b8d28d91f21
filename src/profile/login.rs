//! Signing in once per profile. A login is copied only where the manifest says that two copies can
//! refresh independently; any other stays in the box home where it was made.

use anyhow::Result;
use camino::Utf8PathBuf;

use super::DEFAULT;
use crate::files::{Stamp, replace_file};
use crate::manifest::Harness;
use crate::plan::Plan;
use crate::state::BoxHome;

const MAX_TOKEN_BYTES: u64 = 1 << 20;

/// One login file: where the harness keeps it, and the profile's copy.
struct Token {
    place: Utf8PathBuf,
    in_profile: Utf8PathBuf,
    /// The default profile is signed in as the user is, when the host has the file.
    is_on_host: bool,
}

fn tokens(home: &BoxHome, harness: &Harness) -> Vec<Token> {
    let (auth, profile) = (&harness.manifest.auth, &home.identity.profile);
    let token = |file: &String| {
        let place = harness.resolve(file);
        let in_profile =
            home.state.login_dir(profile, harness).join(place.file_name().unwrap_or_default());
        Token { is_on_host: profile == DEFAULT && place.is_file(), place, in_profile }
    };
    auth.files.iter().filter(|_| auth.copy).map(token).collect()
}

/// The login files that a box gets, each with its place there.
pub fn sources(plan: &Plan) -> impl Iterator<Item = (Utf8PathBuf, Utf8PathBuf)> {
    let source = |token: Token| {
        (if token.is_on_host { token.place.clone() } else { token.in_profile }, token.place)
    };
    tokens(&plan.home, &plan.harness).into_iter().map(source)
}

/// Gives the profile a login that was made or refreshed in a box. The host's is never written.
pub fn collect(home: &BoxHome, harness: &Harness) -> Result<()> {
    for Token { place, in_profile, .. } in
        tokens(home, harness).into_iter().filter(|token| !token.is_on_host)
    {
        let known = in_profile.metadata().ok().as_ref().map(Stamp::of);
        let is_newer = |stamp: &Stamp| {
            stamp.size > 0 && known.is_none_or(|known| stamp.modified > known.modified)
        };
        let Some((stamp, token)) =
            home.stamp(&place).filter(is_newer).zip(home.read(&place, MAX_TOKEN_BYTES))
        else {
            continue;
        };
        // An untouched copy of the host's must not outlive the user's signing out.
        if super::mirrored_files(home).contains(&place) {
            continue;
        }
        // A box that wrecked its home must not sign every other workspace out.
        if is_json(&token)
            || (str::from_utf8(&token).is_ok()
                && !std::fs::read(&in_profile).is_ok_and(|old| is_json(&old)))
        {
            replace_file(&in_profile, &token)?;
            std::fs::File::open(&in_profile)?
                .set_modified(stamp.time().min(std::time::SystemTime::now()))?;
        }
    }
    Ok(())
}

fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok()
}

/// How a box will be signed in, or `None` when the user will have to do it there.
pub fn describe(plan: &Plan) -> Option<String> {
    let (harness, auth) = (&plan.harness, &plan.harness.manifest.auth);
    let variable = auth
        .variables
        .iter()
        .find(|name| plan.spec.env.contains_key(*name))
        .map(|name| format!("the variable {name}"));
    let copied = || {
        sources(plan)
            .find(|(source, _)| source.is_file())
            .map(|(source, _)| format!("a copy of {source}"))
    };
    let own = || auth.files.iter().any(|file| plan.home.stamp(&harness.resolve(file)).is_some());
    variable.or_else(copied).or_else(|| own().then(|| "this workspace's own login".to_owned()))
}

/// What to tell a user whose login cannot be shared between boxes.
pub fn advice(plan: &Plan) -> Option<String> {
    let advice =
        plan.harness.manifest.auth.advice.as_ref().filter(|_| !plan.harness.manifest.auth.copy)?;
    Some(format!(
        "a copy of {}'s login would sign you out, so a login made in the box serves this workspace only. For all of them, {advice} under [env] in {}",
        plan.harness.name(),
        plan.profile.file(),
    ))
}
