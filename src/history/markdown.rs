//! Writes conversations as Markdown in which their text can never become structure.

use super::{Conversation, Entry, Transcript, one_line};
use crate::manifest::transcript::TextKind;
use crate::ui::printable;

/// An indented code block, to stand after a paragraph or heading and a blank line. Unlike a fence
/// it has no end that the text could forge, and no line of it starts at the margin.
pub fn block(text: &str) -> String {
    let lines = text.lines().map(|line| match line.trim_end() {
        "" => String::new(),
        line => format!("    {}", printable(line)),
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// Text for within a line.
pub fn inline(text: &str) -> String {
    let mut escaped = String::new();
    for c in printable(&one_line(text, usize::MAX)).chars() {
        if "\\`*_[]<>#|~&".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

/// A code span, for paths and commands.
pub fn code(text: &str) -> String {
    let text = printable(text).replace('\n', "\\n");
    match text.split(|c| c != '`').map(str::len).max() {
        None | Some(0) if !text.is_empty() => format!("`{text}`"),
        longest => format!("{0} {text} {0}", "`".repeat(longest.unwrap_or(0) + 1)),
    }
}

pub fn conversation(conversation: Conversation<'_>, transcript: &Transcript) -> String {
    let title = Some(transcript.title.as_str()).filter(|title| !title.is_empty());
    let facts = [
        ("Conversation", Some(code(conversation.id))),
        ("Harness", Some(inline(conversation.harness()))),
        ("Directory", conversation.workspace().map(|dir| code(dir.as_str()))),
        ("Subagent of", conversation.owner.parent.as_deref().map(code)),
        ("Turns", Some(transcript.turns.to_string())),
        ("Incomplete", transcript.fault.as_deref().map(code)),
    ];
    let facts = facts.into_iter().filter_map(|(name, fact)| Some(format!("- {name}: {}\n", fact?)));
    let (title, facts) = (inline(title.unwrap_or("Untitled")), facts.collect::<String>());
    format!("# {title}\n\n{facts}{}", turns(transcript.entries.iter(), "##"))
}

/// Entries under headings of the given level, starting with a blank line.
pub fn turns<'a>(entries: impl Iterator<Item = &'a Entry>, level: &str) -> String {
    let mut text = String::new();
    let mut agent_has_heading = false;
    for entry in entries.filter(|entry| entry.kind != TextKind::File) {
        let is_prompt = entry.kind == TextKind::Prompt;
        if is_prompt || !agent_has_heading {
            let who = if is_prompt { "user" } else { "agent" };
            let time = entry.time.map(|time| time.strftime(", %Y-%m-%d %H:%M UTC").to_string());
            text += &format!("\n{level} Turn {}: {who}{}\n", entry.turn, time.unwrap_or_default());
        }
        agent_has_heading = !is_prompt;
        text += &match &entry.tool {
            Some(tool) if entry.text.is_empty() => format!("\nTool {}\n", code(tool)),
            Some(tool) => format!("\nTool {}: {}\n", code(tool), code(&entry.text)),
            None => format!("\n{}\n", block(&entry.text)),
        };
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use pulldown_cmark::{Event, Options, Parser, Tag};

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(1024))]

        #[test]
        fn text_adds_no_structure(text in "x([-#`*_<>!=|~&:\\\\\\[\\]() \t\r\n\u{1b}a]|```|<b>){0,24}") {
            let page = format!("# a {}\n\nb {} c\n\n{}\n\n# d\n", inline(&text), code(&text), block(&text));
            let structure: Vec<_> = Parser::new_ext(&page, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH)
                .filter_map(|event| match event {
                    Event::Text(_) | Event::End(_) => None,
                    Event::Start(Tag::Heading { .. }) => Some("heading"),
                    Event::Start(Tag::Paragraph) => Some("paragraph"),
                    Event::Start(Tag::CodeBlock(_)) => Some("block"),
                    Event::Code(_) => Some("span"),
                    _ => Some("other"),
                })
                .collect();
            prop_assert_eq!(structure, ["heading", "paragraph", "span", "block", "heading"]);
            prop_assert!(!page.contains(['\u{1b}', '\r']), "{}", page);
        }
    }
}
