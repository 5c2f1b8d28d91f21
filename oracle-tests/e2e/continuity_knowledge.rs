//! Knowledge items.

use crate::support::{Terminal, World};

cases!(each_engine: a_box_reads_the_operators_and_its_own_item_and_no_other);
cases!(native:
    init_and_sync_run_twice_change_no_byte_and_no_time,
    sync_shows_the_change_and_asks,
    neither_the_rules_nor_a_links_target_become_an_item,
    an_item_of_the_same_name_by_someone_else_is_left_alone,
    the_pointer_is_not_written_through_a_link,
);

const ITEMS: &str = ".gemini/antigravity/knowledge";
const ARCHITECTURE: &str = "continuity/PROJECT_ARCHITECTURE.md";
const SYNC: &[&str] = &["knowledge", "sync", "--yes"];

fn init(world: &World) {
    world.agbox(&["knowledge", "init"]).succeeds();
}

fn items_with(world: &World, text: &str) -> String {
    world.files_with(text, &world.home.join(ITEMS))
}

fn init_and_sync_run_twice_change_no_byte_and_no_time(world: &World) {
    world.sh("git config --global user.name 'Ada Tester'; git init -q; git config user.name Box");
    world.write("shop/GEMINI.md", "MyRule\r\nno newline");
    world.write(format!("{ITEMS}/theirs/metadata.json"), r#"{"summary":"From the IDE"}"#);
    world.agbox(SYNC).exits(1).says("agbox knowledge init");
    world.agbox(&["knowledge", "init"]).succeeds().prints("native");
    world.agbox(SYNC).succeeds().says("2 knowledge items");
    let rules = world.read("shop/GEMINI.md");
    assert!(rules.starts_with("MyRule\r\nno newline\r\n\r\nMANDATORY"), "{rules}");
    assert_eq!(rules.matches("\r\n").count(), 6);
    let operator = format!("{ITEMS}/agbox-operator-profile");
    assert!(world.read(format!("{operator}/artifacts/content.md")).contains("Ada Tester"));
    assert!(world.read(format!("{operator}/metadata.json")).contains("Ada Tester"));
    assert_eq!(items_with(world, "MyRule"), "");

    let snapshot =
        "find ~/shop ~/.config ~/.gemini -printf '%p %T@ %C@\n' -type f -exec cksum {} +";
    let before = world.sh(snapshot);
    init(world);
    world.agbox(&["knowledge", "sync"]).succeeds().says("up to date");
    assert_eq!(world.sh(snapshot), before);
    world.agbox(&["knowledge", "list"]).succeeds().prints("From the IDE").prints("How shop is put");
}

fn sync_shows_the_change_and_asks(world: &World) {
    init(world);
    world.agbox(SYNC).succeeds();
    world.shell(&format!("printf 'Planted\\033[2J\u{200b}\\n' >> {ARCHITECTURE}")).succeeds();
    let sync = || world.agbox(&["knowledge", "sync"]);
    sync().exits(1).prints(r"+Planted\u{1b}[2J\u{200b}").says("--yes");
    for (answer, status) in [("n", 1), ("y", 0)] {
        assert_eq!(items_with(world, "Planted"), "");
        let mut terminal = Terminal::start(sync());
        terminal.expect("Write 1 knowledge item?");
        world.sh(&format!("[ {answer} = n ] || echo Unseen >> {ARCHITECTURE}"));
        terminal.submit(answer, || false);
        terminal.exits(status);
    }
    assert_ne!(items_with(world, "Planted"), "");
    assert_eq!(items_with(world, "Unseen"), "");
}

fn neither_the_rules_nor_a_links_target_become_an_item(world: &World) {
    init(world);
    world.write("secret", "Secret");
    world.write("shop/CLAUDE.md", "Secret rules");
    for (how, cause) in
        [("ln -s ~/secret", "link"), ("ln -s ../CLAUDE.md", "link"), ("cp CLAUDE.md", "rules")]
    {
        world.sh(&format!("rm {ARCHITECTURE}; {how} {ARCHITECTURE}"));
        world.agbox(SYNC).exits(1).says(cause).omits("Secret");
        assert_eq!(items_with(world, "Secret"), "");
    }
}

fn an_item_of_the_same_name_by_someone_else_is_left_alone(world: &World) {
    init(world);
    let theirs = world.write(format!("{ITEMS}/agbox-operator-profile/metadata.json"), "{}");
    world.agbox(SYNC).exits(1).says("was not made by agbox");
    assert_eq!(world.read(theirs), "{}");
}

fn the_pointer_is_not_written_through_a_link(world: &World) {
    let target = world.write(".bashrc", "mine");
    world.sh("ln -s ~/.bashrc GEMINI.md; ln -s AGENTS.md CLAUDE.md");
    world.agbox(&["knowledge", "init"]).exits(1).says("add these lines yourself");
    assert_eq!(world.read(target), "mine");
    world.agbox(&["knowledge", "init", "codex"]).succeeds().says("added a pointer");
    world.agbox(&["knowledge", "init", "claude"]).succeeds().says("already points");
}

fn a_box_reads_the_operators_and_its_own_item_and_no_other(world: &World) {
    world.write(format!("{ITEMS}/theirs/metadata.json"), r#"{"summary":"Item-ide"}"#);
    world.write(".config/agbox/knowledge/OPERATOR_PROFILE.md", "Item-operator");
    for (dir, text) in [("shop", "Item-own"), ("other/shop", "Item-other")] {
        world.write(format!("{dir}/{ARCHITECTURE}"), text);
        world.agbox(SYNC).at(&world.home.join(dir)).succeeds();
    }
    let look = format!("grep -rhoE 'Item-[a-z]+' ~/{ITEMS} | sort -u | xargs");
    let expected = "Item-operator Item-own";
    assert_eq!(world.shell(&look).succeeds().text(), expected);
    let id = world.converse_on_host(&world.workspace, "first");
    let resume = world.boxed("resume").with(&[&id]).passing(&["--"]);
    for command in [world.run(&[]), resume] {
        command.passing(&["-p", "hi"]).acting(format!("run={look}")).succeeds().prints(expected);
    }
    let write = format!("cd ~/{ITEMS}/agbox-operator-profile; ! touch new; ! rm metadata.json");
    world.shell(&write).succeeds().says("Read-only").omits("agbox: warning");
    world.agbox(&["handoff"]).succeeds();
    assert_eq!(world.sh("grep -oE 'Item-[a-z]+' HANDOFF.md | xargs"), expected);
}
