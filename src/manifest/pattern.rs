//! Paths inside a store, and patterns such as `projects/{slug}/{uuid}.jsonl` that match them.

use std::fmt;

use serde::Deserialize;

/// A relative path that cannot leave the store.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct StorePath(String);

impl TryFrom<String> for StorePath {
    type Error = String;

    fn try_from(path: String) -> Result<Self, String> {
        let leaves = |name: &str| matches!(name, "" | "." | ".." | "~") || name.contains('\0');
        match path.split('/').any(leaves) {
            true => Err(format!("`{path}` leaves the store: write a relative path without `..`")),
            false => Ok(Self(path)),
        }
    }
}

impl StorePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for StorePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A literal top directory followed by one or more names with placeholders.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    text: String,
    names: Vec<Vec<Token>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Literal(String),
    Star,
    Id,
    Uuid,
    Key,
    Slug,
    Repository,
}

/// What the placeholders stood for in one path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Captures<'a> {
    pub id: Option<&'a str>,
    pub key: Option<&'a str>,
    /// `{slug}` or `{repository}`.
    pub slug: Option<&'a str>,
}

/// Matching backtracks, so this bounds its cost on a name that a box chose.
const MAX_PLACEHOLDERS_PER_NAME: usize = 3;
const UUID_LENGTH: usize = 36;

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let StorePath(text) = text.try_into()?;
        let names = text.split('/').map(tokenize).collect::<Result<Vec<_>, _>>()?;
        if names.len() < 2 || !matches!(names[0].as_slice(), [Token::Literal(_)]) {
            return Err(format!("`{text}` must start with a directory, as in `chats/{{id}}.db`"));
        }
        Ok(Self { text, names })
    }
}

fn tokenize(name: &str) -> Result<Vec<Token>, String> {
    let mut tokens = Vec::new();
    let mut rest = name;
    while !rest.is_empty() {
        let length = match rest.as_bytes()[0] {
            b'*' => 1,
            b'{' => rest.find('}').map_or(rest.len(), |end| end + 1),
            _ => rest.find(['*', '{']).unwrap_or(rest.len()),
        };
        tokens.push(match &rest[..length] {
            "*" => Token::Star,
            "{id}" => Token::Id,
            "{uuid}" => Token::Uuid,
            "{key}" => Token::Key,
            "{slug}" => Token::Slug,
            "{repository}" => Token::Repository,
            unknown if unknown.starts_with('{') => {
                let known = "{id}, {uuid}, {key}, {slug}, {repository} or *";
                return Err(format!("unknown placeholder `{unknown}`: use {known}"));
            }
            literal => Token::Literal(literal.to_owned()),
        });
        rest = &rest[length..];
    }
    let placeholders = tokens.iter().filter(|token| !matches!(token, Token::Literal(_)));
    if placeholders.count() > MAX_PLACEHOLDERS_PER_NAME {
        return Err(format!("`{name}` has more than {MAX_PLACEHOLDERS_PER_NAME} placeholders"));
    }
    Ok(tokens)
}

impl Token {
    fn accepts(&self, text: &str) -> bool {
        // No early exit: ids are random, so each branch on one of their bytes is a wrong guess.
        let all = |fits: fn(u8) -> bool| text.bytes().fold(true, |all, byte| all & fits(byte));
        let is_word = |byte: u8| byte.is_ascii_alphanumeric() | (byte == b'-') | (byte == b'_');
        match self {
            Self::Literal(literal) => text == literal,
            Self::Star => true,
            Self::Id => all(is_word) && text.starts_with(|first| first != '-'),
            Self::Key => !text.is_empty() && all(|byte| byte.is_ascii_alphanumeric()),
            Self::Slug | Self::Repository => !text.is_empty(),
            Self::Uuid => {
                text.len() == UUID_LENGTH
                    && all(|byte| byte.is_ascii_hexdigit() | (byte == b'-'))
                    && memchr::memchr_iter(b'-', text.as_bytes()).eq([8, 13, 18, 23])
            }
        }
    }
}

fn match_tokens<'a>(tokens: &[Token], name: &'a str, found: &mut Captures<'a>) -> bool {
    let Some((token, later)) = tokens.split_first() else { return name.is_empty() };
    let lengths = match (token, later) {
        (Token::Literal(literal), _) => literal.len()..=literal.len(),
        (Token::Uuid, _) => UUID_LENGTH..=UUID_LENGTH,
        (_, []) => name.len()..=name.len(),
        (_, [Token::Literal(ending)]) => {
            let length = name.len().saturating_sub(ending.len());
            length..=length
        }
        _ => 0..=name.len(),
    };
    for (head, tail) in lengths.rev().filter_map(|length| name.split_at_checked(length)) {
        if match_tokens(later, tail, found) && token.accepts(head) {
            match token {
                Token::Id | Token::Uuid => found.id = Some(head),
                Token::Key => found.key = Some(head),
                Token::Slug | Token::Repository => found.slug = Some(head),
                Token::Literal(_) | Token::Star => {}
            }
            return true;
        }
    }
    false
}

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The directory at the top of the store, which `--history shared` binds.
    pub fn top(&self) -> &str {
        self.text.split('/').next().unwrap_or_default()
    }

    /// The number of names in a matching path.
    pub fn depth(&self) -> usize {
        self.names.len()
    }

    /// Matches one name of a path, the top directory being level 0.
    pub fn match_name<'a>(&self, level: usize, name: &'a str) -> Option<Captures<'a>> {
        let mut found = Captures::default();
        match_tokens(self.names.get(level)?, name, &mut found).then_some(found)
    }

    /// Matches a path, or the start of a path that lies below a matching directory.
    pub fn match_start<'a>(&self, path: &'a str) -> Option<Captures<'a>> {
        let mut found = Captures::default();
        let mut names = path.split('/');
        for tokens in &self.names {
            if !match_tokens(tokens, names.next()?, &mut found) {
                return None;
            }
        }
        Some(found)
    }

    /// Whether a conversation's id is all that varies.
    pub fn follows_from_id(&self) -> bool {
        self.tokens().all(|token| matches!(token, Token::Literal(_) | Token::Id | Token::Uuid))
    }

    /// The path of conversation `id`, when it [follows](Self::follows_from_id).
    pub fn path_of(&self, id: &str) -> Option<String> {
        self.follows_from_id().then(|| super::fill(&self.text, &[("id", id), ("uuid", id)]))
    }

    /// Whether `text` has the shape of this pattern's conversation ids.
    pub fn accepts_id(&self, text: &str) -> bool {
        self.tokens().any(|token| matches!(token, Token::Id | Token::Uuid) && token.accepts(text))
    }

    pub fn has_id(&self) -> bool {
        self.tokens().any(|token| matches!(token, Token::Id | Token::Uuid))
    }

    pub fn has_key(&self) -> bool {
        self.tokens().any(|token| *token == Token::Key)
    }

    pub fn has_slug(&self) -> bool {
        self.tokens().any(|token| matches!(token, Token::Slug | Token::Repository))
    }

    pub fn has_repository(&self) -> bool {
        self.tokens().any(|token| *token == Token::Repository)
    }

    fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.names.iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const UUID: &str = "01a2d753-e018-749f-8417-578668148abf";

    fn pattern(text: &str) -> Pattern {
        text.to_owned().try_into().unwrap()
    }

    #[test]
    fn a_uuid_is_found_behind_a_time_with_dashes() {
        let path = format!("sessions/2027/rollout-2027-01-02T10-11-12-{UUID}.jsonl");
        let found = pattern("sessions/*/rollout-*-{uuid}.jsonl").match_start(&path);
        assert_eq!(found.unwrap().id, Some(UUID));
    }

    #[test]
    fn a_key_takes_all_that_it_can() {
        let found = pattern("blobs/{key}*").match_start("blobs/abc123.png");
        assert_eq!(found.unwrap().key, Some("abc123"));
    }

    #[test]
    fn an_id_cannot_be_mistaken_for_an_option_or_a_path() {
        for id in ["", "-rf", "..", "a/b", "a b"] {
            assert!(!pattern("c/{id}.db").accepts_id(id), "{id}");
        }
    }

    #[test]
    fn paths_that_leave_the_store_are_refused() {
        for text in ["/a/{id}", "../a/{id}", "a/../{id}", "~/a/{id}", "{id}/a", "a", "a/{nope}"] {
            assert!(Pattern::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_filled_pattern_gives_its_values_back(slug in "[^/\0]{1,20}", id in "[a-z0-9][a-z0-9_-]{0,20}") {
            let path = format!("p/{slug}/{id}.jsonl");
            let found = pattern("p/{slug}/{id}.jsonl").match_start(&path).unwrap();
            prop_assert_eq!((found.slug, found.id), (Some(slug.as_str()), Some(id.as_str())));
        }

        #[test]
        fn any_text_is_a_pattern_or_an_error(text in "[a/{}*idé.]{0,16}", path in "[a/idé.]{0,16}") {
            if let Ok(pattern) = Pattern::try_from(text) {
                let matched = pattern.match_start(&path).is_some();
                prop_assert!(!matched || path.starts_with(pattern.top()));
            }
        }
    }
}
