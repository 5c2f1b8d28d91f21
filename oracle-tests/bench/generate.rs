//! Fills a store from a seed, through the stand-in's own writer.

use std::sync::LazyLock;

use anyhow::Result;
use camino::Utf8Path;
use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use rayon::prelude::*;

use crate::home::Home;
use crate::measure::flush_disks;
use crate::store::{Metadata, Store, Turn, append, new_id};

/// A word that one conversation in a hundred has, all of them in the home's workspace.
pub const RARE_WORD: &str = "zeppelin42";

const SEED: u64 = 2024;
const START: Timestamp = Timestamp::constant(1_700_000_000, 0);
const WORKSPACES: usize = 10;
/// Most conversations are short and a few long. The mean is ten.
const TURNS: [usize; 10] = [1, 2, 2, 3, 4, 6, 8, 12, 20, 42];
const VOCABULARY: usize = 50_000;
const PROSE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
pub enum Size {
    Usual,
    Large,
}

impl Size {
    pub const ALL: [Self; 2] = [Self::Usual, Self::Large];

    pub fn name(self) -> &'static str {
        ["usual", "large"][self as usize]
    }

    pub fn conversations(self) -> usize {
        [500, 5_000][self as usize]
    }

    /// How many of them the home's workspace has.
    pub fn own_conversations(self) -> usize {
        self.conversations() / WORKSPACES
    }
}

/// Made-up words, as unevenly common as real ones.
static PROSE: LazyLock<String> = LazyLock::new(|| {
    let mut random = Rng::with_seed(SEED);
    let word = |_| (0..random.usize(2..11)).map(|_| random.lowercase()).collect();
    let words: Vec<String> = (0..VOCABULARY).map(word).collect();
    let mut prose = String::new();
    while prose.len() < PROSE_BYTES {
        prose += &words[(VOCABULARY as f64).powf(random.f64()) as usize - 1];
        prose.push(if random.u8(..12) == 0 { '\n' } else { ' ' });
    }
    prose
});

pub fn text(random: &mut Rng, bytes: usize) -> &'static str {
    &PROSE[random.usize(..PROSE_BYTES - bytes)..][..bytes]
}

pub fn commonest_word() -> &'static str {
    let sample: Vec<_> = PROSE.split_whitespace().take(1_000).collect();
    let count = |word: &&str| sample.iter().filter(|other| *other == word).count();
    sample.iter().copied().max_by_key(count).expect("the prose has words")
}

/// The id of the conversation with this number. Every tenth is in the home's workspace.
pub fn id(number: usize) -> String {
    new_id(&mut Rng::with_seed(SEED + number as u64))
}

pub fn fill(home: &Home, size: Size) -> Result<()> {
    let mut workspaces = vec![home.workspace.clone()];
    for other in 1..WORKSPACES {
        workspaces.push(home.with_workspace(&format!("project-{other}"))?.workspace);
    }
    let converse = |number| converse(&home.store, number, &workspaces[number % WORKSPACES]);
    let log =
        (0..size.conversations()).into_par_iter().map(converse).collect::<Result<String>>()?;
    append(&home.store.prompt_log(), log.as_bytes())?;
    for (number, workspace) in workspaces.iter().enumerate() {
        home.store.set_latest(workspace, &id(number))?;
    }
    flush_disks();
    Ok(())
}

/// Writes one conversation, and returns its lines of the prompt log.
fn converse(store: &Store, number: usize, workspace: &Utf8Path) -> Result<String> {
    let (id, mut random) = (id(number), Rng::with_seed(!SEED - number as u64));
    let created = START + SignedDuration::from_hours(number as i64);
    let conversation =
        store.create(&Metadata { created, ..Metadata::new(id.clone(), workspace) })?;
    store.add_implicit(&mut random)?;
    let mut log = String::new();
    for turn in 0..TURNS[number / WORKSPACES % TURNS.len()] {
        let at = created + SignedDuration::from_mins(turn as i64);
        let [prompt, reply] = [20..300, 200..19_000].map(|bytes| {
            let bytes = random.usize(bytes);
            text(&mut random, bytes).to_owned()
        });
        let has_rare_word = turn == 0 && number.is_multiple_of(100);
        let prompt = if has_rare_word { format!("{RARE_WORD} {prompt}") } else { prompt };
        log += &store.prompt_line(&prompt, workspace, (turn > 0).then_some(&id), at);
        conversation.add_turn(&Turn { prompt, reply }, at)?;
    }
    Ok(log)
}
