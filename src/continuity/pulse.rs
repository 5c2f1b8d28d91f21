//! Where work stands: the last turns, the files touched and the git state.

use anyhow::Result;
use camino::Utf8Path;
use indexmap::IndexSet;

use super::{Desk, git, templates};
use crate::error;
use crate::history::markdown::{self, block, code};
use crate::history::{Entry, Transcript};
use crate::manifest::transcript::TextKind;
use crate::ui::{Ui, count};

const TURNS: u32 = 5;
/// The next agent must read all of this, so it has to fit its context many times over.
const MAX_ENTRIES_OF_A_TURN: usize = 40;
const MAX_MESSAGE_CHARS: usize = 6_000;
const MAX_LISTED: usize = 200;

pub fn render(desk: &Desk<'_>, transcript: &Transcript, ui: Ui) -> Result<String> {
    let git = match git::state(desk) {
        Ok(None) => "This workspace is not a git repository.".to_owned(),
        Ok(Some([status, log])) if log.is_empty() => quote(&status),
        Ok(Some([status, log])) => {
            format!("{}\n\nLatest commits:\n\n{}", quote(&status), quote(&log))
        }
        Err(error) => {
            let cause = error::one_line(&error);
            ui.warn(format!("the hand-off has no git state: {cause}"));
            format!("It could not be read ({}). Run `git status` yourself.", code(&cause))
        }
    };
    let turns = markdown::turns(last_turns(transcript).iter(), "###");
    let files = files(desk, transcript);
    templates::PULSE.render(desk.env, &[("turns", &turns), ("files", &files), ("git", &git)])
}

/// A command's output as a block, with a word on what did not fit.
pub fn quote(output: &str) -> String {
    let mut lines = output.trim_matches(['\r', '\n']).lines();
    let shown: Vec<String> = lines.by_ref().take(MAX_LISTED).map(clipped).collect();
    block(&shown.join("\n")) + &and_more(lines.count(), "line")
}

fn and_more(number: usize, noun: &str) -> String {
    match number {
        0 => String::new(),
        _ => format!("\n\n({} left out.)", count(number, noun)),
    }
}

fn last_turns(transcript: &Transcript) -> Vec<Entry> {
    let is_recent = |entry: &&Entry| transcript.turns - entry.turn < TURNS;
    let recent = transcript.entries.iter().filter(is_recent);
    let recent: Vec<&Entry> = recent.filter(|entry| entry.kind != TextKind::File).collect();
    let mut entries = Vec::new();
    for turn in recent.chunk_by(|one, next| one.turn == next.turn) {
        let shorten = |entry: &&Entry| Entry { text: clipped(&entry.text), ..(*entry).clone() };
        let left_out = turn.len().saturating_sub(MAX_ENTRIES_OF_A_TURN);
        entries.push(shorten(&turn[0]));
        if left_out > 0 {
            let text = format!("[{} left out]", count(left_out, "step"));
            entries.push(Entry { kind: TextKind::Reply, tool: None, text, ..*turn[1] });
        }
        entries.extend(turn[1 + left_out..].iter().map(shorten));
    }
    entries
}

/// Keeps the start and the end of a long text.
pub fn clipped(text: &str) -> String {
    let head = text.char_indices().nth(MAX_MESSAGE_CHARS / 2);
    match head.zip(text.char_indices().nth_back(MAX_MESSAGE_CHARS / 2)) {
        Some(((head, _), (tail, _))) if head < tail => {
            let left_out = count(text[head..tail].chars().count(), "character");
            format!("{}\n[{left_out} left out]\n{}", &text[..head], &text[tail..])
        }
        _ => text.to_owned(),
    }
}

/// The latest first.
fn files(desk: &Desk<'_>, transcript: &Transcript) -> String {
    let touched = transcript.entries.iter().rev().filter(|entry| entry.kind == TextKind::File);
    let paths = touched.map(|entry| Utf8Path::new(&entry.text));
    let paths: IndexSet<_> =
        paths.map(|path| desk.workspace.relative(path).unwrap_or(path.into())).collect();
    if paths.is_empty() {
        return "The conversation records no edit. Commands may still have changed files.".into();
    }
    let listed = paths.iter().take(MAX_LISTED);
    let listed: Vec<_> =
        listed.map(|path| format!("- {}", code(&clipped(path.as_str())))).collect();
    listed.join("\n") + &and_more(paths.len() - listed.len(), "file")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_turn_keeps_its_prompt_and_its_end() {
        let entry = |kind, turn, text: String| Entry { kind, turn, time: None, tool: None, text };
        let mut transcript = Transcript::default();
        transcript.turns = 7;
        transcript
            .entries
            .extend((1..=7).map(|turn| entry(TextKind::Prompt, turn, format!("p{turn}"))));
        transcript
            .entries
            .extend((1..=100).map(|step| entry(TextKind::Reply, 7, format!("r{step}"))));
        let texts: Vec<String> = last_turns(&transcript).into_iter().map(|one| one.text).collect();
        assert_eq!(texts[..7], ["p3", "p4", "p5", "p6", "p7", "[61 steps left out]", "r62"]);
        assert_eq!(texts.last().unwrap(), "r100");
    }
}
