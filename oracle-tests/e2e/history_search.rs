//! `history`, `show`, `search` and `resume`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use agbox::oracle::mock::REPLY;
use camino::{Utf8Path, Utf8PathBuf};
use serde_json::{Value, json};

use crate::real_writer::Writer;
use crate::siblings::{Harness, JOT_MANIFEST, Kind};
use crate::support::{Terminal, World, eventually};

cases!(native_offline:
    the_real_writers_conversations_are_read_with_and_without_a_transcript,
    conversations_of_claude_omp_and_codex_are_listed_shown_found_and_resumed,
);
cases!(native:
    the_list_is_this_workspaces_newest_first_with_subagents_folded,
    words_are_literal_and_the_best_match_comes_first,
    the_index_follows_the_store_and_forgets_what_was_deleted,
    a_conversation_with_too_many_words_to_index_is_still_searched,
    a_damaged_index_is_built_again,
    commands_at_the_same_time_share_the_index,
    damage_is_named_and_hides_nothing_else,
    text_from_history_is_never_obeyed,
    a_link_in_a_store_is_not_read,
    a_manifest_gives_a_new_harness_history,
    a_closed_pipe_is_quiet,
    a_warm_search_reads_nothing_anew,
    resume_continues_in_the_conversations_own_directory,
    resume_does_not_follow_a_link_into_another_workspace,
    resume_offers_a_choice_on_a_terminal,
);

const INDEX: &str = ".cache/agbox/history.v1.db";

/// One field of each conversation that a command prints as JSON.
#[track_caller]
fn each(world: &World, field: &str, arguments: &[&str]) -> Vec<Value> {
    let found = world.agbox(&[arguments[0], "--json"]).with(&arguments[1..]).succeeds().json();
    found["conversations"].as_array().unwrap().iter().map(|one| one[field].clone()).collect()
}

#[track_caller]
fn said(world: &World, id: &str) -> Vec<Value> {
    let shown = world.agbox(&["show", id, "--json"]).succeeds().json();
    shown["entries"].as_array().unwrap().iter().map(|entry| entry["text"].clone()).collect()
}

pub fn uuid(number: u32) -> String {
    format!("{number:08}-0000-4000-8000-000000000000")
}

/// A transcript in Claude Code's format, of prompts and replies in turn.
pub fn transcript(world: &World, number: u32, dir: &Utf8Path, texts: &[&str]) -> Utf8PathBuf {
    let line = |(text, who): (&&str, &&str)| {
        json!({"type": who, "cwd": dir, "message": {"content": text}}).to_string() + "\n"
    };
    let lines: String = texts.iter().zip(["user", "assistant"].iter().cycle()).map(line).collect();
    world.write(format!(".claude/projects/-any/{}.jsonl", uuid(number)), &lines)
}

fn the_real_writers_conversations_are_read_with_and_without_a_transcript(world: &World) {
    let Some(writer) = Writer::find(world) else { return };
    let first = "Rename <Cart> in 购物车";
    let reply = writer.on_host(&["-p", first, "--output-format", "json"]).succeeds().json();
    let id = reply["conversation_id"].as_str().unwrap();
    // A kill leaves the second turn in the write-ahead log.
    writer.on_host(&["--conversation", id, "-p", "Then C++", "--kill"]).exits(137);
    let store = || world.sh("cd ~/.gemini && find . -printf '%p %s %T@\n' | sort");
    for change in ["true", "truncate -s0 brain/*/.system_generated/logs/*.jsonl", "rm -r brain"] {
        world.sh(&format!("cd ~/.gemini/antigravity-cli && {change}"));
        let before = store();
        assert_eq!(each(world, "title", &["history"]), [first]);
        assert_eq!(each(world, "turns", &["history", "--harness", "agy"]), [2]);
        assert_eq!(said(world, &id[..4]), [first, REPLY, "Then C++", REPLY]);
        assert_eq!(each(world, "id", &["search", "c++", "购物"]), [id]);
        assert!(each(world, "id", &["search", "ADDITIONAL_METADATA"]).is_empty());
        assert_eq!(store(), before);
    }
}

fn conversations_of_claude_omp_and_codex_are_listed_shown_found_and_resumed(world: &World) {
    for kind in [Kind::Claude, Kind::Omp, Kind::Codex] {
        let Some(harness) = Harness::set_up(world, kind) else { return };
        let (name, opening) = (harness.name, format!("Ask {}-one", harness.name));
        harness.on_host(&harness.begin(&opening)).succeeds();
        harness.on_host(&harness.go_on("TurnTwo")).succeeds();
        assert_eq!(each(world, "title", &["history", "--harness", name]), [&*opening]);
        assert_eq!(each(world, "turns", &["history", "--harness", name]), [2]);
        let id = each(world, "id", &["history"]).remove(0);
        let id = id.as_str().unwrap();
        assert_eq!(said(world, id), [&opening, REPLY, "TurnTwo", REPLY]);
        assert_eq!(each(world, "id", &["search", &opening, "turntwo"]), [id]);

        let allow = format!("localhost:{}", harness.mock.port());
        let resume = world.boxed("resume").with(&[id, "--allow", &allow]);
        let resume = harness.with_variables(resume).at(&world.home);
        let has_resumed = || harness.mock.saw_together(&[&opening, "TurnTwo", "TurnThree"]);
        if kind == Kind::Codex {
            // Its screen shows the earlier replies again, so only the mock tells of the new turn.
            let mut terminal = Terminal::start(resume.passing(&["--", "TurnThree"]));
            terminal.expect(REPLY);
            eventually(|| "the resumed turn".to_owned(), || has_resumed().then_some(()));
            terminal.submit("/quit", || false);
            terminal.exits(0);
        } else {
            resume.passing(&["--", "-p", "TurnThree"]).succeeds();
        }
        assert!(has_resumed(), "{name}");
    }
    assert_eq!(each(world, "harness", &["history"]), ["codex", "omp", "claude"]);
    assert_eq!(each(world, "id", &["search", REPLY]).len(), 3);
    for own_word in ["environment_context", "system-reminder"] {
        assert!(each(world, "id", &["search", own_word]).is_empty(), "{own_word}");
    }
}

fn the_list_is_this_workspaces_newest_first_with_subagents_folded(world: &World) {
    world.agy(&["-p", "parent"]).acting("type=again").acting("subagent=errand").succeeds();
    let parent = world.latest(&world.workspace);
    world.write(world.store().annotation(&parent), r#"title:"Caf\303\251""#);
    transcript(world, 1, &world.workspace.join("src"), &["below"]);
    transcript(world, 2, &world.home.join("shop2"), &["neighbour"]);
    world.sh("git init -q vendor/lib");
    transcript(world, 3, &world.workspace.join("vendor/lib"), &["nested"]);
    assert_eq!(each(world, "title", &["history"]), ["below", "Café"]);
    assert_eq!(each(world, "title", &["history", "--all", "-n", "2"]), ["nested", "neighbour"]);
    world.agbox(&["history"]).succeeds().prints("antigravity      2  Café (+1 subagent)");
    assert_eq!(each(world, "id", &["search", "errand"]), [&*parent]);
    assert!(each(world, "id", &["search", "neighbour"]).is_empty());
    assert_eq!(each(world, "id", &["search", "--all", "neighbour"]), [uuid(2)]);
    world.agbox(&["show", "0000000"]).exits(1).says("3 conversations").says(&uuid(2));
    world.agbox(&["show", "nothing"]).exits(1).says("agbox history --all");
}

fn words_are_literal_and_the_best_match_comes_first(world: &World) {
    let odd = r#"foo-bar a:b say "hi" C++ NOT near* (x) --force 修复购物车 カートを直す"#;
    transcript(world, 1, &world.workspace, &["cart cart cart cart", odd]);
    transcript(world, 2, &world.workspace, &["foo bar a b hi C near x force 购 物", "a cart"]);
    let words = r#"foo-bar a:b "hi" hi" c++ NOT near* (x) --force 车 购物 カート"#;
    for word in words.split(' ') {
        assert_eq!(each(world, "id", &["search", "--", word]), [uuid(1)], "{word}");
    }
    assert_eq!(each(world, "id", &["search", "cart"]), [uuid(1), uuid(2)]);
    world.agbox(&["search", "购物"]).succeeds().prints("修复**购物**车");
    world.agbox(&["search", "cart", "-n", "1"]).succeeds().says("--limit");
    world.agbox(&["search", " "]).exits(1).says("nothing to search for");
}

fn the_index_follows_the_store_and_forgets_what_was_deleted(world: &World) {
    let path = transcript(world, 1, &world.workspace, &["SecretOne"]);
    transcript(world, 2, &world.workspace, &["stays"]);
    assert_eq!(each(world, "id", &["search", "SecretOne"]), [uuid(1)]);
    let mode = |path: &str| fs::metadata(world.home.join(path)).unwrap().permissions().mode();
    assert_eq!((mode(INDEX) & 0o777, mode(".cache/agbox") & 0o777), (0o600, 0o700));
    transcript(world, 1, &world.workspace, &["SecretOne", "and", "SecretTwo"]);
    assert_eq!(each(world, "turns", &["history"]), [2, 1]);
    assert_eq!(each(world, "id", &["search", "SecretTwo"]), [uuid(1)]);
    fs::remove_file(path).unwrap();
    assert_eq!(each(world, "id", &["history"]), [uuid(2)]);
    assert_eq!(world.files_with("Secret", &world.home), "");
    assert!(each(world, "id", &["search", "SecretOne"]).is_empty());
}

fn a_conversation_with_too_many_words_to_index_is_still_searched(world: &World) {
    let words: Vec<String> = (0..150_000).map(|number| format!("w{number}")).collect();
    transcript(world, 1, &world.workspace, &[&words.join(" ")]);
    assert_eq!(each(world, "id", &["search", "w0", "w149999"]), [uuid(1)]);
    assert!(each(world, "id", &["search", "w150000"]).is_empty());
}

fn a_damaged_index_is_built_again(world: &World) {
    transcript(world, 1, &world.workspace, &["needle"]);
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes[..100].fill(b'x'),
        |bytes| bytes[20_000..].fill(0xff),
        |bytes| bytes.truncate(40_000),
    ];
    each(world, "id", &["search", "needle"]);
    for damage in damages {
        let mut bytes = fs::read(world.home.join(INDEX)).unwrap();
        damage(&mut bytes);
        fs::write(world.home.join(INDEX), bytes).unwrap();
        world.agbox(&["search", "needle"]).succeeds().says("built again").prints("**needle**");
    }
}

fn commands_at_the_same_time_share_the_index(world: &World) {
    (0..20).for_each(|number| drop(transcript(world, number, &world.workspace, &["needle"])));
    let commands = [&["search", "needle", "--json"][..], &["history", "--json"]];
    let running: Vec<_> = (0..8).map(|at| world.agbox(commands[at % 2]).spawn()).collect();
    for command in running {
        let found = command.finish().exits(0).omits("built again").json();
        assert_eq!(found["conversations"].as_array().unwrap().len(), 20);
    }
}

fn damage_is_named_and_hides_nothing_else(world: &World) {
    let broken = world.converse_on_host(&world.workspace, "needle in a database");
    let torn = transcript(world, 1, &world.workspace, &["needle before"]);
    let whole = world.read(&torn);
    let being_written = transcript(world, 2, &world.workspace, &[]);
    world.write(being_written, &format!("\u{feff}{}\r\n\r\n{{\"ty", whole.trim_end()));
    world.agbox(&["history"]).succeeds().omits("damaged");

    world.write(&torn, &format!("{whole}{{\"torn\n{}", whole.replace("before", "after")));
    world.write(world.store().database(&broken), "not a database at all, whatever its name says");
    world.write(".config/agbox/manifests/omp.toml", "version = ");
    for command in [&["history"][..], &["search", "needle"]] {
        let done = world.agbox(command).succeeds().says("2 damaged conversations");
        done.says(&broken).says(&uuid(1)).says("omp is left out").omits(&uuid(2));
        assert_eq!(each(world, "id", command).len(), 3);
    }
    world
        .agbox(&["show", &uuid(1)])
        .succeeds()
        .prints("needle after")
        .says("1 line cannot be read");
}

fn text_from_history_is_never_obeyed(world: &World) {
    let text = "needle \x1b]0;x\x07 \u{9b}2J \u{202e} \r\x7f\n# Heading\n```\n<script>";
    transcript(world, 1, &world.workspace.join("\x1b[2J\n"), &[text, text]);
    let id = uuid(1);
    for command in [&["history", "--all"][..], &["search", "--all", "needle"], &["show", &id]] {
        for format in [&[][..], &["--json"]] {
            let shown = world.agbox(command).with(format).succeeds().prints("needle").text();
            let obeyed = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
            assert!(!shown.contains(obeyed), "{shown:?}");
            assert!(!shown.lines().any(|line| line == "# Heading" || line == "```"), "{shown}");
        }
    }
    assert_eq!(said(world, &id), [text, text]);
}

fn a_link_in_a_store_is_not_read(world: &World) {
    let id = world.converse_on_host(&world.workspace, "honest");
    let secret = world.write("secret", r#"{"type":"USER_INPUT","content":"Secret"}"#);
    world.sh(&format!("ln -sf {secret} {}", world.store().transcript(&id)));
    assert_eq!(said(world, &id)[0], "honest");
    assert!(each(world, "id", &["search", "Secret"]).is_empty());
}

fn a_manifest_gives_a_new_harness_history(world: &World) {
    world.write(".config/agbox/manifests/jot.toml", JOT_MANIFEST);
    let line = json!({"dir": world.workspace, "who": "me", "said": "needle"});
    world.write(".jot/chats/one.jsonl", &line.to_string());
    assert_eq!(each(world, "turns", &["history"]), [0]);
    let rules = r#"transcript.source = [{ rule = [{ is = "prompt", when = { who = "me" }, text = "said" }] }]"#;
    world.write(".config/agbox/manifests/jot.toml", &format!("{JOT_MANIFEST}{rules}"));
    assert_eq!(each(world, "turns", &["search", "needle"]), [1]);
}

fn a_closed_pipe_is_quiet(world: &World) {
    transcript(world, 1, &world.workspace, &["long", &"line\n".repeat(100_000)]);
    for format in ["", "--json"] {
        let script = format!("set -o pipefail; agbox show 0000 {format} | head -c 1");
        assert_eq!(world.command("bash").with(&["-c", &script]).succeeds().stderr, "");
    }
}

fn a_warm_search_reads_nothing_anew(world: &World) {
    world.converse_on_host(&world.workspace, "needle");
    transcript(world, 1, &world.workspace, &["needle"]);
    each(world, "id", &["search", "needle"]);
    let index = fs::read(world.home.join(INDEX)).unwrap();
    assert_eq!(each(world, "id", &["search", "needle"]).len(), 2);
    assert_eq!(each(world, "id", &["history", "--all"]).len(), 2);
    assert!(fs::read(world.home.join(INDEX)).unwrap() == index);
}

fn resume_continues_in_the_conversations_own_directory(world: &World) {
    let dir = world.mkdir("blog");
    let id = world.converse_on_host(&dir, "first");
    let resume = || world.boxed("resume").with(&[&id[..6]]).passing(&["--", "-p", "second"]);
    resume().acting("run=pwd").succeeds().prints("Earlier you said: first").prints(dir.as_str());
    assert_eq!(world.prompts_of(&id), ["first", "second"]);
    world.sh("rmdir ~/blog");
    resume().exits(125).says("blog");
}

fn resume_does_not_follow_a_link_into_another_workspace(world: &World) {
    let id = world.converse_on_host(&world.mkdir("shop/sub"), "first");
    world.sh("mkdir ~/private; rmdir sub; ln -s ~/private sub");
    world.boxed("resume").with(&[&id]).exits(125).says("private");
    assert_eq!(world.prompts_of(&id), ["first"]);
}

fn resume_offers_a_choice_on_a_terminal(world: &World) {
    let older = world.converse_on_host(&world.workspace, "zebra");
    world.converse_on_host(&world.workspace, "mouse");
    world.boxed("resume").exits(125).says("agbox history");
    let mut interrupted = Terminal::start(world.boxed("resume"));
    interrupted.expect("zebra");
    interrupted.submit("\x03", || false);
    interrupted.expect("\x1b[?25h");
    interrupted.exits(130);
    let mut terminal = Terminal::start(world.boxed("resume").passing(&["--", "-p", "again"]));
    terminal.expect("zebra");
    terminal.submit("z", || false);
    terminal.expect("Earlier you said: zebra");
    terminal.exits(0);
    assert_eq!(world.prompts_of(&older), ["zebra", "again"]);
}
