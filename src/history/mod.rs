//! Lists, reads and searches the conversations in the user's stores. Never writes to a store.

mod archive;
mod index;
pub mod markdown;
mod overview;
mod record;
mod refresh;
mod search;
mod title;
mod transcript;
mod words;

pub use archive::{Archive, Conversation, Scope};
pub use overview::{Damage, Found, Overview, list};
pub use search::{Hit, Snippet, search};
pub use transcript::{Entry, Transcript};
pub use words::Query;

/// Text on one line, cut to `most` characters.
pub fn one_line(text: &str, most: usize) -> String {
    let spaced = text.split_whitespace().flat_map(|word| [" ", word]).skip(1);
    let mut characters = spaced.flat_map(str::chars);
    let mut line: String = characters.by_ref().take(most).collect();
    if characters.next().is_some() {
        line.pop();
        line.push('…');
    }
    line
}
