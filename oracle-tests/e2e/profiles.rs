//! The user's rules and settings go into a box, one way, and what a box changes stays in it.

use crate::support::World;

cases!(everywhere:
    the_harness_sees_the_rules_and_skills_of_the_user,
    saving_by_rename_works_and_leaves_the_host_alone,
);
cases!(native:
    what_was_left_out_is_said_once,
    a_change_on_the_host_reaches_the_next_box,
    trust_carries_over_only_where_the_host_gives_it,
    a_named_profile_has_its_own_files_and_the_same_history,
);

const SETTINGS: &str = ".gemini/antigravity-cli/settings.json";

fn the_harness_sees_the_rules_and_skills_of_the_user(world: &World) {
    let files = [
        ".gemini/GEMINI.md",
        ".gemini/AGENTS.md",
        ".gemini/config/rules/style.md",
        ".gemini/config/workflows/ship.md",
        ".gemini/antigravity-cli/keybindings.json",
        ".gemini/antigravity-cli/cache/onboarding.json",
    ];
    for file in files {
        world.write(file, &format!("{{\"is\": \"{file}\"}}\n"));
    }
    world.write("dotfiles/skills/review/SKILL.md", "a linked skill\n");
    world.sh("ln -s ~/dotfiles/skills ~/.gemini/config/skills");
    let read = format!("cd; cat {} .gemini/config/skills/review/SKILL.md", files.join(" "));
    assert_eq!(world.shell(&read).succeeds().omits("warning").text(), world.sh(&read));
}

fn saving_by_rename_works_and_leaves_the_host_alone(world: &World) {
    world.write(SETTINGS, r#"{"theme":"host"}"#);
    world.write(world.in_store("antigravity-oauth-token"), "host token");
    world.write(".gitconfig", "[user]\nname = Host\n");
    world.converse_on_host(&world.workspace, "x");
    let host = || (world.fingerprint(&world.home.join(".gemini")), world.read(".gitconfig"));
    let before = host();
    let save = r#"git config --global user.name Box; cd ~/.gemini/antigravity-cli
                  echo '{"theme":"box"}' >new; mv new settings.json
                  echo 'box token' >new; mv new antigravity-oauth-token"#;
    world.shell(save).succeeds();
    assert_eq!(host(), before);
    let read = format!("cat ~/{SETTINGS} ~/.gemini/*/*-token; git config user.name");
    world.shell(&read).succeeds().prints("\"box\"").prints("box token").prints("Box");
}

fn what_was_left_out_is_said_once(world: &World) {
    world.write(".gemini/config/mcp_config.json", "{}");
    world.write(".gemini/config/hooks.json", "{}");
    let absent = "cd ~/.gemini; test ! -e config/mcp_config.json -a ! -e config/hooks.json";
    world.shell(absent).succeeds().says("mcp_config.json").says("hooks.json");
    world.shell(absent).succeeds().omits("mcp_config.json");
}

fn a_change_on_the_host_reaches_the_next_box(world: &World) {
    world.write(".gemini/GEMINI.md", "old rule");
    let dropped = world.write(".gemini/config/rules/dropped.md", "dropped rule");
    let read = || world.shell("grep -r rule ~/.gemini").succeeds();
    read().prints("old rule").prints("dropped rule");
    world.write(".gemini/GEMINI.md", "newer rule");
    std::fs::remove_file(dropped).unwrap();
    read().prints("newer rule").omits("dropped rule");
}

fn trust_carries_over_only_where_the_host_gives_it(world: &World) {
    let blog = world.mkdir("blog");
    world.write(SETTINGS, &serde_json::json!({"trustedWorkspaces": [blog]}).to_string());
    let read = world.shell(&format!("cat ~/{SETTINGS}"));
    read.clone().at(&blog).succeeds().prints(blog.as_str());
    read.succeeds().omits(blog.as_str()).omits(world.workspace.as_str());
}

fn a_named_profile_has_its_own_files_and_the_same_history(world: &World) {
    world.write(".gemini/GEMINI.md", "default rule");
    world.write(world.in_store("antigravity-oauth-token"), "default token");
    world.converse_on_host(&world.workspace, "start");
    world.run(&[]).with(&["--profile", "work"]).exits(125).says("agbox profile create");
    world.agbox(&["profile", "create", "work"]).succeeds();
    world.agbox(&["profile", "list"]).succeeds().prints("work");
    let dir = world.agbox(&["profile", "path", "work"]).succeeds().text();
    world.write(format!("{dir}/home/.gemini/GEMINI.md"), "work rule");
    let run = world.run(&["-c", "-p", "at work"]).with(&["--profile", "work"]);
    let run = run.acting("run=grep -rE 'rule|token' ~/.gemini").succeeds();
    run.prints("work rule").omits("default rule").omits("default token");
    assert_eq!(world.conversations(), ["start | at work"]);
}
