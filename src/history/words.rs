//! What counts as a word, for the index and for a query alike.
//!
//! Text falls into pieces: a run of letters and digits, one character of a script that is written
//! without spaces, or one mark. The index holds each piece and each pair that touches, as hashes. So
//! `C++` and `購物車` narrow a search as well as any word does, and nothing that a user types ever
//! reaches FTS5's query language. A candidate counts only once its text is seen to hold the words.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use memchr::memmem;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::refusal;

const MAX_WORDS: usize = 64;
/// More would not narrow the candidates further.
const MAX_TERMS_OF_A_WORD: usize = 16;
/// Bounds the memory for text such as base64, whose terms never repeat.
const MAX_TERMS: usize = 1 << 17;
/// Stands for the terms beyond that limit, and makes a text a candidate for every query.
pub const OVERFLOW: &str = "overflow";
const TERM_LETTERS: usize = 7;

/// Lower case, with every character at the offset that it had.
pub fn fold(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    let lower = |c: char| match c {
        _ if c.is_ascii() => c.to_ascii_lowercase(),
        'ς' => 'σ',
        _ => c.to_lowercase().next().filter(|lower| lower.len_utf8() == c.len_utf8()).unwrap_or(c),
    };
    let mut folded = String::with_capacity(text.len());
    folded.extend(text.chars().map(lower));
    folded
}

/// Whether `c` forms one piece with its like.
fn joins(c: char) -> bool {
    c.is_alphanumeric()
        && !matches!(c,
            '\u{e00}'..='\u{eff}' // Thai, Lao
            | '\u{1000}'..='\u{109f}' // Myanmar
            | '\u{1780}'..='\u{17ff}' // Khmer
            | '\u{2e80}'..='\u{9fff}' // Kana, Han
            | '\u{ac00}'..='\u{d7ff}' // Hangul, whose particles touch their word
            | '\u{f900}'..='\u{faff}' | '\u{ff00}'..='\u{ffdf}' | '\u{20000}'..='\u{3ffff}')
}

/// Calls `visit` with each piece and, where one touches it from the left, with both together.
fn for_each_piece(folded: &str, mut visit: impl FnMut(&str, Option<&str>)) {
    let mut characters = folded.char_indices().peekable();
    let mut previous = None;
    while let Some((start, first)) = characters.next() {
        if first.is_whitespace() || first.is_control() {
            previous = None;
            continue;
        }
        while joins(first) && characters.next_if(|(_, next)| joins(*next)).is_some() {}
        let end = characters.peek().map_or(folded.len(), |(end, _)| *end);
        visit(&folded[start..end], previous.map(|from| &folded[from..end]));
        previous = Some(start);
    }
}

fn push_term(terms: &mut String, hash: u64) {
    let letter = |index| b"0123456789abcdefghijklmnopqrstuv"[(hash >> (5 * index)) as usize % 32];
    terms.extend((0..TERM_LETTERS).map(|index| char::from(letter(index))));
    terms.push(' ');
}

/// The terms of some texts, for FTS5. A term is repeated once for each doubling of its count:
/// that is all that ranking needs, and it keeps a word that is everywhere cheap to rank.
pub fn terms<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let mut terms = String::new();
    let mut counts = HashMap::<u64, u32>::new();
    for text in texts {
        for_each_piece(&fold(text), |piece, pair| {
            for term in [Some(piece), pair].into_iter().flatten() {
                if counts.len() < MAX_TERMS {
                    *counts.entry(xxh3_64(term.as_bytes())).or_default() += 1;
                }
            }
        });
    }
    for (hash, count) in &counts {
        (0..=count.ilog2()).for_each(|_| push_term(&mut terms, *hash));
    }
    terms + if counts.len() < MAX_TERMS { "" } else { OVERFLOW }
}

/// Words that must all occur in a conversation, in any case.
#[derive(Clone, Debug)]
pub struct Query {
    words: Vec<String>,
}

impl Query {
    pub fn new(text: &str) -> Result<Self> {
        let words = text.split(|c: char| c.is_whitespace() || c.is_control());
        let mut words: Vec<String> = words.filter(|word| !word.is_empty()).map(fold).collect();
        words.sort();
        words.dedup();
        match words.len() {
            0 => Err(refusal("there is nothing to search for", "give at least one word")),
            1..=MAX_WORDS => Ok(Self { words }),
            _ => Err(refusal(format!("a search has at most {MAX_WORDS} words"), "give fewer")),
        }
    }

    /// The FTS5 expression that every match satisfies.
    pub(super) fn expression(&self) -> String {
        let mut expression = String::new();
        for word in &self.words {
            let mut pairs = Vec::new();
            for_each_piece(word, |_, pair| pairs.extend(pair.map(|pair| xxh3_64(pair.as_bytes()))));
            if pairs.is_empty() {
                pairs.push(xxh3_64(word.as_bytes()));
            }
            let pairs = pairs.into_iter().take(MAX_TERMS_OF_A_WORD);
            pairs.for_each(|hash| push_term(&mut expression, hash));
        }
        expression
    }

    /// For each word, where it stands in `folded` and is not part of a longer one.
    pub(super) fn places<'a>(
        &'a self,
        folded: &'a str,
    ) -> impl Iterator<Item = impl Iterator<Item = Range<usize>>> {
        self.words.iter().map(move |word| {
            let finder = memmem::Finder::new(word);
            let find = move |from: usize| Some(from + finder.find(&folded.as_bytes()[from..])?);
            let starts = std::iter::successors(find(0), move |start| find(start + 1));
            starts.map(|start| start..start + word.len()).filter(move |place| {
                let runs_on =
                    |before: &str, after: &str| before.ends_with(joins) && after.starts_with(joins);
                !runs_on(&folded[..place.start], word) && !runs_on(word, &folded[place.end..])
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn occurs(query: &Query, text: &str) -> bool {
        query.places(&fold(text)).all(|mut places| places.next().is_some())
    }

    fn is_candidate(query: &Query, text: &str) -> bool {
        let indexed = terms([text].into_iter());
        let has = |term| indexed.split(' ').any(|indexed| indexed == term);
        query.expression().split_whitespace().all(has)
    }

    #[test]
    fn words_are_literal_whole_and_of_any_case() {
        let text = "Use C++ for foo-bar, say \"hi\" to a:b; ÉCOLE 修复购物车bug カートを直す";
        let found = r#"c++ FOO-BAR foo "hi" a:b école 车 购物 购物车 车bug bug カート + use"#;
        for word in found.split(' ') {
            let query = Query::new(word).unwrap();
            assert!(occurs(&query, text) && is_candidate(&query, text), "{word}");
        }
        for word in ["c#", "foo_bar", "fo", "\"foo\"", "b:a", "ecole", "购车", "foo*", "NOT"] {
            let query = Query::new(word).unwrap();
            assert!(!occurs(&query, text) && !is_candidate(&query, text), "{word}");
        }
    }

    proptest! {
        #![proptest_config(seeded(2048))]

        #[test]
        fn the_index_misses_no_occurrence(text in "[aAİ+中 \u{301}]{0,12}", word in "[aİ+中\u{301}]{1,3}") {
            let query = Query::new(&word).unwrap();
            prop_assert!(!occurs(&query, &text) || is_candidate(&query, &text));
        }

        #[test]
        fn any_word_is_found_between_spaces(before: String, word in "[^\\s\\p{Cc}]{1,40}", after: String) {
            let (query, text) = (Query::new(&word).unwrap(), format!("{before} {word} {after}"));
            prop_assert_eq!(fold(&text).len(), text.len());
            prop_assert!(occurs(&query, &text) && is_candidate(&query, &text));
        }
    }
}
