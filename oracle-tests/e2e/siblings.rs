//! The real Claude Code, omp and Codex against the mock model, and a harness that a user adds.

use std::time::Duration;

use agbox::oracle::mock::{Mock, REPLY};
use serde_json::json;

use crate::support::{Cmd, Terminal, World, real_harness};

cases!(each_engine_offline:
    claude_goes_from_box_to_host_to_box,
    omp_goes_from_box_to_host_to_box,
    codex_goes_from_box_to_host_to_box,
);
cases!(native_offline:
    the_slugs_of_claude_match_on_awkward_paths,
    the_slugs_of_omp_match_on_awkward_paths,
    claude_deletes_no_old_transcript_of_the_host,
    prompts_typed_into_omp_reach_its_database_and_index,
    prompts_typed_into_claude_and_codex_reach_their_logs,
);
cases!(native: a_manifest_in_the_config_directory_adds_a_harness);

pub const JOT_MANIFEST: &str = r#"
    version = 1
    program.command = "jot"
    roots.store = ["~/.jot"]
    conversation.workspace = ["dir"]
    mount = [{ path = "chats/{id}.jsonl", kind = "jsonl", main = true }]
"#;
const KEY: &str = "dummy-key-for-the-mock-model";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Claude,
    Omp,
    Codex,
}

pub struct Harness<'a> {
    pub world: &'a World,
    kind: Kind,
    pub name: &'static str,
    bin: String,
    pub mock: Mock,
    /// The name or address by which the harness knows the mock.
    host: &'static str,
}

impl<'a> Harness<'a> {
    pub fn set_up(world: &'a World, kind: Kind) -> Option<Self> {
        Self::set_up_with(world, kind, Mock::start().unwrap(), "localhost")
    }

    /// Configures the harness on the host as its user would, to talk to `mock`.
    pub fn set_up_with(
        world: &'a World,
        kind: Kind,
        mock: Mock,
        host: &'static str,
    ) -> Option<Self> {
        let (url, workspace) = (format!("http://{host}:{}", mock.port()), world.workspace.as_str());
        let name = match kind {
            Kind::Claude => {
                let trusted = json!({"hasTrustDialogAccepted": true});
                let state = json!({
                    "hasCompletedOnboarding": true,
                    "projects": {workspace: trusted, world.home.join("blog"): trusted},
                    "customApiKeyResponses": {"approved": [&KEY[KEY.len() - 20..]]},
                });
                world.write(".claude.json", &state.to_string());
                "claude"
            }
            Kind::Omp => {
                let model = json!({
                    "id": "m", "name": "m", "input": ["text", "image"],
                    "contextWindow": 200_000, "maxTokens": 4096,
                });
                let api = "anthropic-messages";
                let provider =
                    json!({"baseUrl": url, "apiKey": KEY, "api": api, "models": [model]});
                let models = json!({"providers": {"mock": provider}});
                world.write(".omp/agent/models.yml", &models.to_string());
                let config = "modelRoles: {default: mock/m}\nstartup: {checkUpdate: false}\n";
                world.write(".omp/agent/config.yml", config);
                "omp"
            }
            Kind::Codex => {
                let config = format!(
                    "model = 'm'\nmodel_provider = 'mock'\ncheck_for_update_on_startup = false\n\
                     features.daemon_auto_start = false\n\
                     projects.'{workspace}'.trust_level = 'trusted'\n\
                     [model_providers.mock]\nname = 'mock'\nbase_url = '{url}/v1'\n\
                     env_key = 'OPENAI_API_KEY'\nwire_api = 'responses'\n"
                );
                world.write(".codex/config.toml", &config);
                world.sh("git init -q");
                "codex"
            }
        };
        let bin = real_harness(&format!("{name}/node_modules/.bin"))?;
        Some(Self { world, kind, name, bin, mock, host })
    }

    fn address(&self) -> String {
        format!("{}:{}", self.host, self.mock.port())
    }

    pub fn with_variables(&self, command: Cmd) -> Cmd {
        let command = command.first_on_path(&self.bin);
        match self.kind {
            Kind::Claude => command
                .env("ANTHROPIC_BASE_URL", format!("http://{}", self.address()))
                .env("ANTHROPIC_API_KEY", KEY)
                .env("DISABLE_AUTOUPDATER", 1)
                .env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", 1)
                .env("CLAUDE_CODE_TMPDIR", self.world.root.join("tmp")),
            Kind::Omp => command.env("OMP_SKIP_SETUP", 1),
            Kind::Codex => command.env("OPENAI_API_KEY", KEY),
        }
    }

    pub fn on_host(&self, arguments: &[&str]) -> Cmd {
        self.with_variables(self.world.command(self.name).passing(arguments))
    }

    pub fn in_box(&self, arguments: &[&str]) -> Cmd {
        let allow = self.address();
        let options = [self.name, "--allow", &allow, "--env", "OMP_SKIP_SETUP=1"];
        self.with_variables(self.world.run(arguments).with(&options))
    }

    pub fn begin<'p>(&self, prompt: &'p str) -> Vec<&'p str> {
        if self.kind == Kind::Codex { vec!["exec", prompt] } else { vec!["-p", prompt] }
    }

    pub fn go_on<'p>(&self, prompt: &'p str) -> Vec<&'p str> {
        match self.kind {
            Kind::Codex => vec!["exec", "resume", "--last", prompt],
            _ => vec!["-c", "-p", prompt],
        }
    }

    /// One turn through the terminal interface.
    pub fn type_prompt(&self, command: Cmd, prompt: &str) {
        let (ready, quit) = match self.kind {
            Kind::Claude => ("❯", "/exit"),
            Kind::Omp => ("Welcome", "/exit"),
            Kind::Codex => ("anything", "/quit"),
        };
        let mut terminal = Terminal::start(command);
        terminal.expect(ready);
        let earlier = self.mock.requests().len();
        terminal.submit(prompt, || self.mock.requests().len() > earlier);
        terminal.expect(REPLY);
        terminal.submit(quit, || false);
        terminal.exits(0);
    }
}

fn claude_goes_from_box_to_host_to_box(world: &World) {
    go_from_box_to_host_to_box(world, Kind::Claude);
}

fn omp_goes_from_box_to_host_to_box(world: &World) {
    go_from_box_to_host_to_box(world, Kind::Omp);
}

fn codex_goes_from_box_to_host_to_box(world: &World) {
    go_from_box_to_host_to_box(world, Kind::Codex);
}

fn go_from_box_to_host_to_box(world: &World, kind: Kind) {
    let Some(harness) = Harness::set_up(world, kind) else { return };
    // Gives the host its indexes, and an older conversation that must not be the one continued.
    harness.on_host(&harness.begin("Older")).succeeds();
    harness.in_box(&harness.begin("TurnOne")).succeeds().says("verified").omits("does not know");
    harness.on_host(&harness.go_on("TurnTwo")).succeeds();
    assert!(harness.mock.saw_together(&["TurnOne", "TurnTwo"]));
    harness.in_box(&harness.go_on("TurnThree")).succeeds().says("verified");
    assert!(harness.mock.saw_together(&["TurnOne", "TurnTwo", "TurnThree"]));
    world.assert_nothing_pending();
}

fn the_slugs_of_claude_match_on_awkward_paths(world: &World) {
    match_slugs(world, Kind::Claude, &["é日本 😀:x", &"long-name/".repeat(25)]);
}

fn the_slugs_of_omp_match_on_awkward_paths(world: &World) {
    match_slugs(world, Kind::Omp, &["é日本 😀:x", "../tmp/scratch", "../elsewhere"]);
}

fn match_slugs(world: &World, kind: Kind, awkward: &[&str]) {
    let Some(harness) = Harness::set_up(world, kind) else { return };
    // The first two have one slug.
    for (index, path) in ["a/b", "a-b"].iter().chain(awkward).enumerate() {
        let dir = world.mkdir(path).canonicalize_utf8().unwrap();
        let (first, second) = (format!("First{index}x"), format!("Second{index}x"));
        harness.on_host(&harness.begin(&first)).at(&dir).succeeds();
        harness.in_box(&harness.go_on(&second)).at(&dir).succeeds().says("verified");
        assert!(harness.mock.saw_together(&[&first, &second]), "{path}");
    }
    let search = world.shell("grep -rhoE 'First[0-9]x' ~ | sort -u").with(&[harness.name]);
    let search = harness.with_variables(search).at(&world.home.join("a/b"));
    assert_eq!(search.succeeds().text(), "First0x");
}

fn claude_deletes_no_old_transcript_of_the_host(world: &World) {
    let Some(quick) = Harness::set_up(world, Kind::Claude) else { return };
    quick.on_host(&["-p", "ours"]).succeeds();
    quick.on_host(&["-p", "theirs"]).at(&world.mkdir("blog")).succeeds();
    let old = world.sh("ls ~/.claude/projects/*/*.jsonl");
    world.sh("touch -d '60 days ago' ~/.claude/projects/*/*.jsonl");
    world.write("shop/.claude/settings.json", r#"{"cleanupPeriodDays":1}"#);
    let survivors = || old.lines().filter(|path| std::fs::exists(path).unwrap()).count();

    // Its clean-up starts about five seconds into a run.
    let mock = Mock::start_slow(Duration::from_secs(10)).unwrap();
    let slow = Harness { mock, ..quick };
    for history in ["workspace", "shared"] {
        slow.in_box(&["-p", "slow"]).with(&["--history", history]).succeeds();
        assert_eq!(survivors(), 2, "--history {history}");
    }
    slow.on_host(&["-p", "slow"]).succeeds();
    assert_eq!(survivors(), 0, "the clean-up never ran, so this test shows nothing");
}

fn prompts_typed_into_omp_reach_its_database_and_index(world: &World) {
    let Some(omp) = Harness::set_up(world, Kind::Omp) else { return };
    omp.type_prompt(omp.on_host(&[]), "HostPrompt");
    omp.type_prompt(omp.in_box(&[]), "BoxPrompt");
    omp.type_prompt(omp.on_host(&[]), "LaterPrompt");
    let database = rusqlite::Connection::open(world.home.join(".omp/agent/history.db")).unwrap();
    let check = "INSERT INTO history_fts (history_fts, rank) VALUES ('integrity-check', 1)";
    database.execute_batch(check).unwrap();
    let all = "SELECT group_concat(prompt) FROM history";
    let all: String = database.query_row(all, [], |row| row.get(0)).unwrap();
    for prompt in ["HostPrompt", "BoxPrompt", "LaterPrompt"] {
        let query = "SELECT count(*) FROM history_fts WHERE history_fts MATCH ?1";
        assert_eq!(database.query_row(query, [prompt], |row| row.get(0)), Ok(1), "{prompt}: {all}");
    }
}

fn prompts_typed_into_claude_and_codex_reach_their_logs(world: &World) {
    for kind in [Kind::Claude, Kind::Codex] {
        let Some(harness) = Harness::set_up(world, kind) else { return };
        harness.type_prompt(harness.in_box(&[]), "BoxPrompt");
        let log = world.read(format!(".{}/history.jsonl", harness.name));
        assert_eq!(log.matches("BoxPrompt").count(), 1, "{log}");
        world.assert_nothing_pending();
    }
}

fn a_manifest_in_the_config_directory_adds_a_harness(world: &World) {
    world.write(".config/agbox/manifests/jot.toml", JOT_MANIFEST);
    let jot = r#"mkdir -p ~/.jot/chats; echo "{\"dir\":\"$PWD\"}" >~/.jot/chats/$1.jsonl; ls ~/.jot/chats"#;
    world.write_script(world.root.join("bin/jot"), jot);
    world.command("jot").with(&["ours"]).succeeds();
    world.command("jot").with(&["theirs"]).at(&world.mkdir("blog")).succeeds();
    let run = world.run(&["new"]).with(&["jot"]).succeeds().says("1 conversation");
    assert_eq!(run.text(), "new.jsonl\nours.jsonl");
    assert_eq!(world.sh("ls ~/.jot/chats"), "new.jsonl\nours.jsonl\ntheirs.jsonl");
}
