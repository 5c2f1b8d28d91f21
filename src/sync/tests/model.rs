//! Random edits, deletions, crashes and syncs, checked against the four promises about history.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;

use proptest::prelude::*;

use super::*;
use crate::testing::{crashing_at, seeded};

const IDS: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Copy, Debug)]
enum Act {
    Say(&'static str),
    Delete(&'static str),
    Prompt,
    /// On the host, work in the other workspace; in the box, an attempt to reach it.
    Elsewhere,
    /// On the host, trimming the log; in the box, garbage over a conversation.
    Spoil(&'static str),
}

#[derive(Clone, Debug)]
struct Session {
    before: Vec<Act>,
    launch_crash: Option<u32>,
    after_launch_crash: Vec<Act>,
    in_box: Vec<Act>,
    on_host: Vec<Act>,
    teardown_crash: Option<u32>,
    after_teardown_crash: Vec<Act>,
}

fn acts(most: usize) -> impl Strategy<Value = Vec<Act>> {
    let id = || prop::sample::select(&IDS);
    let act = prop_oneof![
        6 => id().prop_map(Act::Say),
        1 => id().prop_map(Act::Delete),
        3 => Just(Act::Prompt),
        1 => Just(Act::Elsewhere),
        1 => id().prop_map(Act::Spoil),
    ];
    prop::collection::vec(act, 0..=most)
}

prop_compose! {
    fn session()(
        before in acts(3), launch_crash in prop::option::of(0..20u32), after_launch_crash in acts(1),
        in_box in acts(5), on_host in acts(1), teardown_crash in prop::option::of(0..25u32), after_teardown_crash in acts(2),
    ) -> Session {
        Session { before, launch_crash, after_launch_crash, in_box, on_host, teardown_crash, after_teardown_crash }
    }
}

/// What must be true, tracked by words that are never repeated.
struct Model {
    world: World,
    words: usize,
    /// Turns that the host has had, and has not deleted.
    host_turns: BTreeMap<&'static str, BTreeSet<String>>,
    /// Turns of this session that the box has not destroyed itself.
    box_turns: BTreeMap<&'static str, Vec<String>>,
    /// Conversations that something other than the box's own turns has happened to.
    disturbed: BTreeSet<&'static str>,
    prompts: BTreeSet<String>,
    trimmed: BTreeSet<String>,
    foreign_turns: Vec<String>,
}

impl Model {
    fn word(&mut self, kind: &str) -> String {
        self.words += 1;
        format!("{kind}-{}-", self.words)
    }

    fn say(store: &Store, id: &str, dir: &str, word: &str) -> bool {
        match (store.at(&format!("chats/{id}.db")).exists(), store.turns(id).is_empty()) {
            (false, _) => store.start_in(id, dir, word),
            (true, false) => store.say(id, word),
            (true, true) => return false,
        }
        true
    }

    fn on_host(&mut self, act: Act) {
        let word = self.word(if matches!(act, Act::Elsewhere) { "private" } else { "host" });
        let World { host, shop, other, .. } = &self.world;
        match act {
            Act::Say(id) => {
                // Continuing what the box did is no disturbance.
                let has_all = self
                    .box_turns
                    .get(id)
                    .is_none_or(|turns| turns.iter().all(|turn| host.turns(id).contains(turn)));
                self.disturbed.extend((!has_all).then_some(id));
                assert!(Self::say(host, id, shop, &word), "the host's {id} is broken");
                self.host_turns.entry(id).or_default().insert(word);
            }
            Act::Delete(id) => {
                self.box_turns.entry(id).or_default().retain(|turn| !host.mentions(turn));
                host.delete(id);
                self.host_turns.remove(id);
                self.disturbed.insert(id);
            }
            Act::Prompt => {
                host.type_prompt(shop, &word);
                self.prompts.insert(word);
            }
            Act::Elsewhere => {
                Self::say(host, "theirs", other, &word);
                host.type_prompt(other, &word);
                self.foreign_turns.push(word);
            }
            Act::Spoil(_) => {
                let log = host.read("prompts.jsonl");
                let (first, rest) = log.split_once('\n').unwrap_or_default();
                self.trimmed
                    .extend(self.prompts.extract_if(.., |word| first.contains(word.as_str())));
                write(&host.at("prompts.jsonl"), rest);
            }
        }
    }

    fn in_box(&mut self, act: Act) {
        let word = self.word(if matches!(act, Act::Elsewhere) { "forged" } else { "box" });
        let World { boxed, shop, other, .. } = &self.world;
        match act {
            Act::Say(id) if Self::say(boxed, id, shop, &word) => {
                self.box_turns.entry(id).or_default().push(word)
            }
            Act::Say(_) => {}
            Act::Prompt => {
                boxed.type_prompt(shop, &word);
                self.prompts.insert(word);
            }
            Act::Delete(id) | Act::Spoil(id) => {
                boxed.delete(id);
                if matches!(act, Act::Spoil(_)) {
                    write(&boxed.at(&format!("chats/{id}.db")), &word);
                }
                self.box_turns.remove(id);
                self.disturbed.insert(id);
            }
            Act::Elsewhere => {
                Self::say(boxed, "theirs", other, &word);
                boxed.type_prompt(other, &word);
                write(&boxed.at("token"), &word);
                write(&boxed.at("notes/x/script"), "true");
                std::fs::set_permissions(
                    boxed.at("notes/x/script"),
                    PermissionsExt::from_mode(0o755),
                )
                .unwrap();
                let _ = std::os::unix::fs::symlink(boxed.at("token"), boxed.at("notes/x/link"));
            }
        }
    }

    fn play(&mut self, session: &Session) {
        session.before.iter().for_each(|act| self.on_host(*act));
        if let Some(step) = session.launch_crash {
            crashing_at(step, || self.world.launch());
            self.check_always();
            session.after_launch_crash.iter().for_each(|act| self.on_host(*act));
        }
        self.world.launch();
        self.check_always();
        let held = self.held();
        self.disturbed = held.clone();
        for id in IDS.iter().filter(|id| !held.contains(*id)) {
            assert_eq!(
                self.world.boxed.turns(id),
                self.world.host.turns(id),
                "{id} is not in step after a launch"
            );
        }

        session.in_box.iter().for_each(|act| self.in_box(*act));
        session.on_host.iter().for_each(|act| self.on_host(*act));
        if let Some(step) = session.teardown_crash {
            crashing_at(step, || self.world.teardown());
            self.check_always();
            session.after_teardown_crash.iter().for_each(|act| self.on_host(*act));
        }
        self.world.teardown();
        self.check_always();
        self.check_arrival();
        assert_eq!(self.world.host.staged_and_other_files().0, [""; 0]);
    }

    fn held(&self) -> BTreeSet<&'static str> {
        IDS.into_iter().filter(|id| self.world.held().iter().any(|(key, _)| key == id)).collect()
    }

    /// Nothing on the host is lost, a box gets one workspace, and only history comes out.
    fn check_always(&self) {
        let World { host, boxed, .. } = &self.world;
        for (id, turn) in
            self.host_turns.iter().flat_map(|(id, turns)| turns.iter().map(move |turn| (id, turn)))
        {
            assert!(
                host.turns(id).contains(turn) || self.world.is_kept(turn),
                "the host lost {turn}"
            );
        }
        assert_eq!(host.turns("theirs"), self.foreign_turns);
        assert!(!boxed.mentions("private-") && !host.mentions("forged-"));
        let is_plain = |path: &Utf8PathBuf| {
            path.symlink_metadata()
                .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 == 0)
        };
        assert!(host.files().iter().all(is_plain));
    }

    /// It arrives, once, or it is held for a reason.
    fn check_arrival(&mut self) {
        let (host, held) = (&self.world.host, self.held());
        assert!(held.is_subset(&self.disturbed), "held for no reason: {:?}", self.world.held());
        for (id, turns) in std::mem::take(&mut self.box_turns) {
            for turn in turns {
                let arrived = host.turns(id).iter().filter(|other| **other == turn).count();
                assert!(
                    arrived == 1 || (held.contains(id) && self.world.is_kept(&turn)),
                    "{turn} did not arrive"
                );
                self.host_turns.entry(id).or_default().extend((arrived == 1).then_some(turn));
            }
        }
        let log = host.read("prompts.jsonl");
        assert!(
            self.prompts.iter().all(|word| log.matches(word).count() == 1),
            "{log} lacks or doubles one of {:?}",
            self.prompts
        );
        assert!(self.trimmed.iter().all(|word| log.matches(word).count() <= 1));
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn the_promises_hold_whatever_happens(sessions in prop::collection::vec(session(), 1..5)) {
        let mut model = Model {
            world: World::new(),
            words: 0,
            host_turns: BTreeMap::new(),
            box_turns: BTreeMap::new(),
            disturbed: BTreeSet::new(),
            prompts: BTreeSet::new(),
            trimmed: BTreeSet::new(),
            foreign_turns: Vec::new(),
        };
        // The other workspace's name must be taken before a box can try to take it.
        model.on_host(Act::Elsewhere);
        sessions.iter().for_each(|session| model.play(session));
    }
}
