//! What is particular to the stores of Claude Code, omp and Codex: side files, memory, locks, rows,
//! and the variables that move them.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use camino::Utf8Path;

use crate::siblings::{Harness, Kind};
use crate::support::{World, as_root};

cases!(native_offline:
    pasted_text_travels_with_its_prompt,
    an_image_travels_with_its_transcript,
    the_memory_of_claude_follows_the_repository,
    codex_lists_and_resumes_a_thread_of_the_box_without_its_permissions,
    claude_resumes_a_conversation_of_the_box_without_its_permissions,
    variables_move_each_store,
    each_harness_reaches_its_model_through_the_proxy,
);
cases!(native: a_merge_waits_for_the_lock_of_the_harness, a_stale_lock_directory_is_taken_over);

fn in_box_of(harness: &Harness<'_>, script: &str) -> String {
    harness.with_variables(harness.world.shell(script).with(&[harness.name])).succeeds().text()
}

fn pasted_text_travels_with_its_prompt(world: &World) {
    let Some(claude) = Harness::set_up(world, Kind::Claude) else { return };
    let paste = |word: &str| format!("\x1b[200~{}\x1b[201~", format!("{word} ").repeat(200));
    claude.type_prompt(claude.on_host(&[]), &paste("HostPaste"));
    claude.type_prompt(claude.on_host(&[]).at(&world.mkdir("blog")), &paste("OtherPaste"));
    claude.type_prompt(claude.in_box(&[]), &paste("BoxPaste"));
    let list = "grep -rhoE '[A-Za-z]+Paste' ~/.claude/paste-cache | sort -u";
    assert_eq!(world.sh(list), "BoxPaste\nHostPaste\nOtherPaste");
    assert_eq!(in_box_of(&claude, list), "BoxPaste\nHostPaste");
}

/// A picture of noise, which is too large to stay inside a transcript.
const DRAW: &str = r#"
import random, struct, sys, zlib
random.seed(sys.argv[1])
def chunk(body): return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
rows = b"".join(b"\0" + random.randbytes(3 * 64) for _ in range(64))
parts = [b"IHDR" + struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
open(sys.argv[1], "wb").write(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
"#;

fn an_image_travels_with_its_transcript(world: &World) {
    let Some(omp) = Harness::set_up(world, Kind::Omp) else { return };
    let draw = |dir: &Utf8Path, name: &str| {
        world.command("python3").with(&["-c", DRAW, name]).at(dir).succeeds();
        format!("@{name}")
    };
    let list = "ls ~/.omp/agent/blobs";
    let (shop, blog) = (&world.workspace, &world.mkdir("blog"));
    omp.on_host(&["-p", &draw(blog, "other.png"), "Other"]).at(blog).succeeds();
    let others = world.sh(list);
    omp.on_host(&["-p", &draw(shop, "host.png"), "OnHost"]).succeeds();
    let before = world.sh(list);
    omp.in_box(&["-c", "-p", &draw(shop, "box.png"), "InBox"]).succeeds().says("verified");

    let after = world.sh(list);
    assert!(!others.is_empty() && others.len() < before.len() && before.len() < after.len());
    let ours: Vec<_> = after.lines().filter(|blob| !others.contains(blob)).collect();
    assert_eq!(in_box_of(&omp, list), ours.join("\n"));
    omp.on_host(&omp.go_on("Again")).succeeds();
    let last = omp.mock.requests().pop().unwrap().body;
    assert_eq!((last.matches("\"base64\"").count(), last.contains("blob:sha256")), (2, false));
}

fn the_memory_of_claude_follows_the_repository(world: &World) {
    let Some(claude) = Harness::set_up(world, Kind::Claude) else { return };
    world.sh("git init -q");
    claude.on_host(&["-p", "ours"]).succeeds();
    claude.on_host(&["-p", "theirs"]).at(&world.mkdir("blog")).succeeds();
    world.sh(
        "cd ~/.claude/projects; for d in *; do echo Remember${d##*-} >./$d/memory/MEMORY.md; done",
    );
    claude.in_box(&["-p", "Below"]).at(&world.mkdir("shop/src")).succeeds();
    assert!(claude.mock.saw_together(&["Below", "Remembershop"]));
    let edit = "cd ~/.claude/projects; cat ./*/memory/*; echo Edited >$(ls ./*/memory/MEMORY.md)";
    assert_eq!(in_box_of(&claude, edit), "Remembershop");
    claude.on_host(&["-p", "Later"]).succeeds();
    assert!(claude.mock.saw_together(&["Later", "Edited"]));
    assert!(!claude.mock.saw_together(&["Later", "Remember"]));
}

fn codex_lists_and_resumes_a_thread_of_the_box_without_its_permissions(world: &World) {
    let Some(codex) = Harness::set_up(world, Kind::Codex) else { return };
    codex.on_host(&codex.begin("Older")).succeeds();
    codex.type_prompt(codex.in_box(&["--dangerously-bypass-approvals-and-sandbox"]), "InBox");
    let database = rusqlite::Connection::open(world.home.join(".codex/state_5.sqlite")).unwrap();
    let query =
        "SELECT approval_mode || sandbox_policy FROM threads WHERE first_user_message = 'InBox'";
    let permissions: String = database.query_row(query, [], |row| row.get(0)).unwrap();
    assert_eq!(permissions, r#"on-request{"type":"read-only"}"#);

    codex.type_prompt(codex.on_host(&["resume", "--last"]), "OnHost");
    assert!(codex.mock.saw_together(&["InBox", "OnHost"]));
    let turns = world.sh("grep -rhi turn_context $(grep -rl InBox ~/.codex/sessions)");
    let is_unbound = |turn: &str| turn.contains("danger-full-access");
    assert_eq!(turns.lines().map(is_unbound).collect::<Vec<_>>(), [true, false], "{turns}");
}

fn claude_resumes_a_conversation_of_the_box_without_its_permissions(world: &World) {
    let Some(claude) = Harness::set_up(world, Kind::Claude) else { return };
    claude.type_prompt(claude.in_box(&["--permission-mode", "acceptEdits"]), "InBox");
    claude.type_prompt(claude.on_host(&["-c"]), "OnHost");
    assert!(claude.mock.saw_together(&["InBox", "OnHost"]));
    let prompts = world
        .sh(r#"grep -h '"type":"user"' ~/.claude/projects/*/*.jsonl | grep -E 'InBox|OnHost'"#);
    let accepts = prompts.lines().map(|line| line.to_lowercase().contains("acceptedits"));
    assert_eq!(accepts.collect::<Vec<_>>(), [true, false], "{prompts}");
}

fn variables_move_each_store(world: &World) {
    // The variable, its value, where the settings then go, and where the conversations.
    let moves = [
        (Kind::Claude, "CLAUDE_CONFIG_DIR", "{root}/a", "{root}/a", "{root}/a/projects"),
        (Kind::Codex, "CODEX_HOME", "{root}/b", "{root}/b", "{root}/b/sessions"),
        (Kind::Omp, "PI_CODING_AGENT_DIR", "{root}/c", "{root}/c", "{root}/c/sessions"),
        (Kind::Omp, "PI_CONFIG_DIR", ".pi", "~/.pi/agent", "~/.pi/agent/sessions"),
        (
            Kind::Omp,
            "OMP_PROFILE",
            "p",
            "~/.omp/profiles/p/agent",
            "~/.omp/profiles/p/agent/sessions",
        ),
        (
            Kind::Omp,
            "PI_PROFILE",
            "q",
            "~/.omp/profiles/q/agent",
            "~/.omp/profiles/q/agent/sessions",
        ),
        (Kind::Omp, "OMP_PROFILE", "default", "~/.omp/agent", "~/.omp/agent/sessions"),
        (Kind::Omp, "XDG_DATA_HOME", "{root}/d", "~/.omp/agent", "{root}/d/omp/sessions"),
    ];
    for (kind, variable, value, settings, conversations) in moves {
        let Some(harness) = Harness::set_up(world, kind) else { return };
        let [value, settings, conversations] = [value, settings, conversations]
            .map(|text| text.replace("{root}", world.root.as_str()));
        let usual = match kind {
            Kind::Claude => "~/.claude.json",
            Kind::Codex => "~/.codex/config.toml",
            Kind::Omp => "~/.omp/agent/*.yml",
        };
        world.sh(&format!("mkdir -p {settings} {conversations}; cp -u {usual} {settings} || true"));
        let run = harness.in_box(&harness.begin("InBox")).env(variable, &value);
        run.succeeds().says("verified").omits("does not know");
        harness.on_host(&harness.go_on("OnHost")).env(variable, &value).succeeds();
        assert!(harness.mock.saw_together(&["InBox", "OnHost"]), "{variable}");
        world.sh(&format!("grep -rq OnHost {conversations}"));
    }
}

/// The box has no route to this address, so only the proxy can take a request there.
const FAR: &str = "198.51.100.7";

fn each_harness_reaches_its_model_through_the_proxy(world: &World) {
    as_root(&format!("ip address add {FAR}/32 dev lo"));
    for kind in [Kind::Claude, Kind::Omp, Kind::Codex] {
        let mock = agbox::oracle::mock::Mock::start().unwrap();
        let port = mock.port();
        let front = TcpListener::bind((FAR, port)).unwrap();
        std::thread::spawn(move || front.incoming().flatten().for_each(|near| relay(near, port)));
        let Some(harness) = Harness::set_up_with(world, kind, mock, FAR) else { return };
        harness.in_box(&harness.begin("ByProxy")).succeeds().says("verified");
        assert!(harness.mock.saw_together(&["ByProxy"]), "{}", harness.name);
    }
}

fn relay(near: TcpStream, port: u16) {
    let far = TcpStream::connect(("127.0.0.1", port)).unwrap();
    for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut from, &mut to);
            to.shutdown(std::net::Shutdown::Write)
        });
    }
}

const CLAUDE_LINE: &str = r#"echo "{\"display\":\"Typed\",\"timestamp\":1,\"project\":\"$PWD\"}" >>~/.claude/history.jsonl"#;

const CODEX_LINE: &str = r#"cd ~/.codex; id=01a2d753-e018-749f-8417-578668148abf; mkdir -p sessions/1/2/3
echo "{\"payload\":{\"cwd\":\"$OLDPWD\"}}" >sessions/1/2/3/rollout-x-$id.jsonl
echo "{\"session_id\":\"$id\",\"ts\":1,\"text\":\"Typed\"}" >>history.jsonl"#;

fn a_merge_waits_for_the_lock_of_the_harness(world: &World) {
    let waits = |name: &str, script: &str, release: &dyn Fn()| {
        let log = world.home.join(format!(".{name}/history.jsonl"));
        let mut run = world.shell(&format!("{script}; echo written")).with(&[name]).spawn();
        run = run.once_it_prints("written");
        // Long enough for a merge that ignores the lock; one that heeds it passes at any length.
        std::thread::sleep(Duration::from_secs(1));
        assert!(run.is_running() && !world.read(&log).contains("Typed"), "{name}");
        release();
        run.finish().exits(0).says("1 prompt");
        assert_eq!(world.read(&log).matches("Typed").count(), 1);
    };
    world.write(".claude/history.jsonl", "");
    let lock = world.mkdir(".claude/history.jsonl.lock");
    world.sh("touch -d '1 hour' ~/.claude/history.jsonl.lock");
    waits("claude", CLAUDE_LINE, &|| fs::remove_dir(&lock).unwrap());
    assert!(!lock.exists());

    let log = File::open(world.write(".codex/history.jsonl", "")).unwrap();
    log.lock().unwrap();
    waits("codex", CODEX_LINE, &|| log.unlock().unwrap());
}

fn a_stale_lock_directory_is_taken_over(world: &World) {
    let lock = world.mkdir(".claude/history.jsonl.lock");
    world.sh("touch -d '1 minute ago' ~/.claude/history.jsonl.lock");
    world.shell(CLAUDE_LINE).with(&["claude"]).succeeds().says("1 prompt");
    assert!(world.read(".claude/history.jsonl").contains("Typed") && !lock.exists());
}
