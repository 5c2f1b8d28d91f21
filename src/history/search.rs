//! Turns the index's candidates into hits, the best first, each with a snippet.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use super::index::Text;
use super::overview::consult;
use super::words::fold;
use super::{Found, Overview, Query, Scope};
use crate::environment::Environment;
use crate::manifest::transcript::TextKind;
use crate::ui::Ui;

const BYTES_BEFORE: usize = 40;
const BYTES_AFTER: usize = 110;
/// Of each word, in looking for the passage that has the most of them.
const PLACES_WEIGHED: usize = 32;

#[derive(Debug, Serialize)]
pub struct Hit {
    #[serde(flatten)]
    pub conversation: Overview,
    /// The subagent whose text matched, when it was not the conversation's own.
    pub subagent: Option<String>,
    pub snippet: Snippet,
}

#[derive(Debug, Serialize)]
pub struct Snippet {
    pub kind: TextKind,
    pub turn: u32,
    /// On one line.
    pub text: String,
    /// The bytes of `text` that matched, in order and apart.
    pub highlights: Vec<Range<usize>>,
}

pub fn search(
    env: &Environment,
    scope: &Scope,
    query: &Query,
    limit: usize,
    ui: Ui,
) -> Result<Found<Hit>> {
    consult(env, scope, Some(query), ui, |view, index| {
        let scored = view.known.iter().enumerate();
        let scored =
            scored.filter_map(|(at, (_, row))| Some((*view.candidates.get(&row.key)?, at)));
        let mut ranked: Vec<(f64, usize)> = scored.collect();
        ranked.sort_unstable_by(|one, other| {
            one.0.total_cmp(&other.0).then_with(|| view.recency(one.1).cmp(&view.recency(other.1)))
        });
        let (mut hits, mut shown) = (Vec::new(), HashSet::new());
        for (_, at) in ranked {
            let ((conversation, row), root) = (&view.known[at], view.roots[at]);
            if !shown.contains(&root)
                && let Some(snippet) = snippet(&index.text(row.key)?, query)
            {
                if hits.len() == limit {
                    return Ok((hits, true));
                }
                shown.insert(root);
                let subagent = (root != at).then(|| conversation.id.to_owned());
                hits.push(Hit { conversation: view.overview(root), subagent, snippet });
            }
        }
        Ok((hits, false))
    })
}

/// The passage with the most of the words, if the text has them all.
fn snippet(Text { first_turn, body }: &Text, query: &Query) -> Option<Snippet> {
    let folded = fold(body);
    let places = query.places(&folded).map(|places| places.take(PLACES_WEIGHED).collect());
    let places: Vec<Vec<Range<usize>>> = places.collect();
    if places.iter().any(Vec::is_empty) {
        return None;
    }
    let words_near = |place: &Range<usize>| {
        let passage = passage(body, place);
        places.iter().filter(|word| word.iter().any(|one| passage.contains(&one.start))).count()
    };
    let best = places.iter().flatten();
    let best = best.min_by_key(|place| (std::cmp::Reverse(words_near(place)), place.start))?;
    let Range { start, end } = passage(body, best);
    let (before, after) = (&body[..start], &body[end..]);
    let text = [
        if before.ends_with(Text::MARKS) { "" } else { "…" },
        &super::one_line(&body[start..end], usize::MAX),
        if after.is_empty() || after.starts_with(Text::MARKS) { "" } else { "…" },
    ]
    .concat();
    let is_reply = before.rmatches(Text::MARKS).next()?.starts_with(Text::REPLY);
    let prompts = memchr::memchr_iter(Text::PROMPT as u8, before.as_bytes()).count();
    Some(Snippet {
        kind: if is_reply { TextKind::Reply } else { TextKind::Prompt },
        turn: first_turn.saturating_add(prompts as u32),
        highlights: highlights(&text, query),
        text,
    })
}

/// What stands around `place` in the same message, cut at spaces where there are any.
fn passage(body: &str, place: &Range<usize>) -> Range<usize> {
    let start = (place.start.saturating_sub(BYTES_BEFORE)..).find(|at| body.is_char_boundary(*at));
    let end = (0..=place.end + BYTES_AFTER).rfind(|at| body.is_char_boundary(*at));
    let (start, end) = (start.unwrap_or(place.start), end.unwrap_or(place.end));
    let (before, after) = (&body[start..place.start], &body[place.end..end]);
    let from = before.rfind(Text::MARKS).or_else(|| before.find(' ')).map_or(0, |at| at + 1);
    let space = || after.rfind(' ').filter(|_| end < body.len());
    start + from..place.end + after.find(Text::MARKS).or_else(space).unwrap_or(after.len())
}

fn highlights(text: &str, query: &Query) -> Vec<Range<usize>> {
    let mut places: Vec<Range<usize>> = query.places(&fold(text)).flatten().collect();
    places.sort_by_key(|place| place.start);
    places.dedup_by(|later, earlier| {
        let touches = later.start <= earlier.end;
        if touches {
            earlier.end = earlier.end.max(later.end);
        }
        touches
    });
    places
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn found(body: &str, words: &str) -> Option<Snippet> {
        snippet(&Text { first_turn: 0, body: body.to_owned() }, &Query::new(words).unwrap())
    }

    #[test]
    fn the_passage_with_the_most_words_is_shown() {
        let body = "\u{1}a cart\u{2}yes\u{1}more\u{2}The Cart\n page is done\u{1}page";
        let snippet = found(body, "page cart").unwrap();
        assert_eq!((snippet.kind, snippet.turn), (TextKind::Reply, 2));
        assert_eq!(snippet.text, "The Cart page is done");
        assert_eq!(snippet.highlights, [4..8, 9..13]);
        assert!(found(body, "cart pag").is_none());
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_snippet_highlights_its_word(before in "\\PC{0,60}", after in "\\PC{0,60}") {
            let snippet = found(&format!("\u{1}{before} Née+中 {after}"), "née+中").unwrap();
            prop_assert_eq!(&snippet.text[snippet.highlights[0].clone()], "Née+中");
        }
    }
}
