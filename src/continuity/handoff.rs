//! Composes a hand-off from one conversation.

use anyhow::{Context, Result};

use super::pending::{Memory, path_of, place};
use super::templates::{GAMEPLAN, HANDOFF, ISSUES, PROMPT, PULSE, RECORDER};
use super::{Desk, FRONT_DOOR, Pending, knowledge, process, pulse};
use crate::error::{self, refusal};
use crate::history::markdown::{self, block, code, inline};
use crate::history::{self, Archive, Conversation, Overview, Scope, Transcript};
use crate::plan::config::Settings;
use crate::ui::{Ui, count};

#[derive(Debug, Default)]
pub struct Order {
    /// An id or its start. Without one, the workspace's latest conversation.
    pub id: Option<String>,
    pub harness: Option<String>,
    pub intent: Option<String>,
    pub recorder: Option<LineRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LineRange {
    from: usize,
    to: usize,
}

impl std::str::FromStr for LineRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = |(from, to): (&str, &str)| from.parse().ok().zip(to.parse().ok());
        match text.split_once('-').and_then(numbers) {
            Some((from, to)) if 1 <= from && from <= to => Ok(Self { from, to }),
            _ => Err("give the first and the last line, counted from 1, as in 120-180"),
        }
    }
}

/// The first prompt of a run that takes over.
pub fn prompt(desk: &Desk<'_>) -> Result<String> {
    let prompt = PROMPT.render(desk.env, &[("path", desk.path(FRONT_DOOR).as_str())])?;
    Ok(prompt.trim_end().to_owned())
}

/// Makes sure of a hand-off for a run. One that waits is kept, with the intent that it was given,
/// unless a conversation has moved on since.
pub fn prepare(desk: &Desk<'_>, ui: Ui) -> Result<()> {
    let (memory, latest) = (Memory::recall(desk), latest(desk, None, ui)?);
    let is_ours = Pending::find(desk).is_some_and(|pending| pending.mark == memory.mark);
    if is_ours && latest.as_ref().is_none_or(|one| one.updated.as_millisecond() <= memory.written) {
        ui.note(format!("using the {FRONT_DOOR} that was waiting"));
        return Ok(());
    }
    let Overview { id, harness, .. } = latest.ok_or_else(nothing_to_hand_off)?;
    write(desk, Order { id: Some(id), harness: Some(harness), ..Order::default() }, ui)
}

pub fn write(desk: &Desk<'_>, order: Order, ui: Ui) -> Result<()> {
    desk.workspace.check(desk.env, &[])?;
    let (id, harness) = match order.id {
        Some(id) => (id, order.harness),
        None => {
            let latest = latest(desk, order.harness, ui)?.ok_or_else(nothing_to_hand_off)?;
            (latest.id, Some(latest.harness))
        }
    };
    let archive = Archive::open(desk.env, harness.as_deref(), ui)?;
    let conversation = archive.find(&id)?;
    let transcript = read(conversation, ui)?;
    if let Some(dir) = conversation.workspace().filter(|dir| !desk.workspace.owns(dir)) {
        ui.warn(format!("this workspace's boxes can now read a conversation held in {dir}"));
    }
    let intent = order.intent.filter(|intent| !intent.trim().is_empty());
    let intent = intent.unwrap_or_else(|| opening_request(desk, conversation, &transcript));
    let files = compose(desk, conversation, &transcript, &intent, order.recorder, ui)?;
    place(desk, &files, intent)?;
    ui.note(format!(
        "wrote {} from {} conversation {} ({})",
        desk.env.abbreviate(&desk.path(FRONT_DOOR)),
        conversation.harness(),
        conversation.id,
        count(transcript.turns as usize, "turn"),
    ));
    Ok(())
}

fn nothing_to_hand_off() -> anyhow::Error {
    refusal(
        "this workspace has no conversation to hand off",
        "`agbox handoff ID` takes one from elsewhere; `agbox history --all` lists the ids",
    )
}

/// Opening a harness and quitting at once leaves a conversation without turns.
fn latest(desk: &Desk<'_>, harness: Option<String>, ui: Ui) -> Result<Option<Overview>> {
    let scope = Scope { workspace: Some(desk.workspace.clone()), harness };
    let found = history::list(desk.env, &scope, usize::MAX, ui)?;
    found.warn_of_damage(ui);
    Ok(found.conversations.into_iter().find(|conversation| conversation.turns > 0))
}

fn read(conversation: Conversation<'_>, ui: Ui) -> Result<Transcript> {
    let (id, transcript) = (conversation.id, conversation.read());
    if transcript.entries.is_empty() {
        let cause = transcript.fault.as_deref().unwrap_or("it has no text that agbox can read");
        let headline = format!("cannot hand off conversation {id}: {cause}");
        return Err(refusal(headline, "name another; `agbox history` lists them"));
    }
    if let Some(fault) = &transcript.fault {
        ui.warn(format!("the hand-off may be incomplete: {fault}"));
    }
    Ok(transcript)
}

/// A conversation that opened by taking over still has the intent that it was handed.
fn opening_request(desk: &Desk<'_>, conversation: Conversation<'_>, of: &Transcript) -> String {
    let inherited = Memory::recall(desk).inherited.swap_remove(conversation.id);
    let inherited = inherited.filter(|_| of.opening.contains(FRONT_DOOR));
    inherited.unwrap_or_else(|| pulse::clipped(&of.opening))
}

/// Each file's path and text.
fn compose(
    desk: &Desk<'_>,
    conversation: Conversation<'_>,
    transcript: &Transcript,
    intent: &str,
    lines: Option<LineRange>,
    ui: Ui,
) -> Result<Vec<(String, String)>> {
    let env = desk.env;
    let whole = markdown::conversation(conversation, transcript);
    let recorder = RECORDER.render(env, &[("conversation", &whole)])?;
    let lines = lines.map(|lines| within(lines, recorder.lines().count())).transpose()?;
    let settings = Settings::default().resolve(env, &desk.workspace)?;
    let issues = settings.issues_command.map(|command| fetch(desk, "issues", &command, ui));
    let mail = settings.mail_command.map(|command| fetch(desk, "mail", &command, ui));

    let verdict = match &lines {
        Some(lines) => format!("Required: read {lines} of it."),
        None => "Not required: do not read it.".to_owned(),
    };
    let gameplan = GAMEPLAN.render(env, &[("intent", &block(intent)), ("recorder", &verdict)])?;
    let values = [
        ("id", code(conversation.id)),
        ("harness", inline(conversation.harness())),
        ("workspace", code(desk.workspace.logical.as_str())),
        ("steps", steps(issues.is_some(), mail.is_some(), lines.as_deref())),
        ("knowledge", knowledge_list(desk)?),
        ("mail", mail.map(|mail| format!("## Mail\n\n{mail}")).unwrap_or_default()),
    ];
    let front_door = HANDOFF.render(env, &values.each_ref().map(|(key, text)| (*key, &**text)))?;
    let mut files = vec![
        (path_of(&HANDOFF), front_door),
        (path_of(&GAMEPLAN), gameplan),
        (path_of(&PULSE), pulse::render(desk, transcript, ui)?),
        (path_of(&RECORDER), recorder),
    ];
    if let Some(issues) = issues {
        files.push((path_of(&ISSUES), ISSUES.render(env, &[("issues", &issues)])?));
    }
    Ok(files)
}

fn within(LineRange { from, to }: LineRange, length: usize) -> Result<String> {
    if from > length {
        let headline = format!("--recorder starts at line {from}, but there are only {length}");
        return Err(refusal(headline, "`agbox show ID | cat -n` numbers the lines"));
    }
    Ok(format!("lines {from}-{}", to.min(length)))
}

fn steps(has_issues: bool, has_mail: bool, lines: Option<&str>) -> String {
    let [gameplan, pulse, issues, recorder] =
        [GAMEPLAN, PULSE, ISSUES, RECORDER].each_ref().map(|file| code(&path_of(file)));
    let steps = [
        Some(format!("Read {gameplan} for the intent.")),
        Some(format!("Read {pulse} for the last turns, the files touched and the git state.")),
        has_issues.then(|| format!("Read {issues} for the open issues.")),
        has_mail.then(|| "Read the mail at the end of this file.".to_owned()),
        Some(match lines {
            Some(lines) => format!("Read {lines} of {recorder}, the whole conversation."),
            None => {
                format!("Do not read {recorder} now. It holds the whole conversation.")
            }
        }),
        Some("Look over the knowledge items below, and read those that bear on the work.".into()),
    ];
    let numbered = steps.into_iter().flatten().zip(1..);
    numbered.map(|(step, number)| format!("{number}. {step}")).collect::<Vec<_>>().join("\n")
}

fn knowledge_list(desk: &Desk<'_>) -> Result<String> {
    let line = |item: &knowledge::Item| {
        let path = code(item.content.as_str());
        format!("- {} ({path}): {}", inline(&item.title), inline(&item.summary))
    };
    let lines: Vec<String> = knowledge::readable(desk)?.iter().map(line).collect();
    Ok(if lines.is_empty() { "There are no items.".to_owned() } else { lines.join("\n") })
}

/// The output of one of the user's own commands. A failure must not read as an empty list.
fn fetch(desk: &Desk<'_>, what: &str, line: &str, ui: Ui) -> String {
    let mut shell = process::command(desk, "sh");
    shell.args(["-c", line]).current_dir(&desk.workspace.resolved);
    shell.env("PWD", &desk.workspace.logical);
    // Tools such as `gh` run git in the workspace.
    let count = desk.env.var("GIT_CONFIG_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0);
    let overrides = [("core.fsmonitor", "false"), ("core.hooksPath", "/dev/null")];
    for (index, (key, value)) in (count..).zip(overrides) {
        shell.env(format!("GIT_CONFIG_KEY_{index}"), key);
        shell.env(format!("GIT_CONFIG_VALUE_{index}"), value);
    }
    shell.env("GIT_CONFIG_COUNT", (count + overrides.len()).to_string());
    match process::output(&mut shell).with_context(|| format!("{what}_command failed")) {
        Ok(output) if output.trim().is_empty() => "None.".to_owned(),
        Ok(output) => pulse::quote(&output),
        Err(error) => {
            ui.warn(error::one_line(&error));
            format!("The {what} could not be fetched. Say so, and do not assume an empty list.")
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_range_runs_forwards_from_line_one(from in 0..9usize, to in 0..9usize, junk in "[-a ]?") {
            let expected = (junk.is_empty() && from >= 1 && to >= from).then_some(LineRange { from, to });
            prop_assert_eq!(format!("{from}-{junk}{to}").parse().ok(), expected);
        }
    }
}
