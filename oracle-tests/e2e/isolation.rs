//! A box gets one workspace, only history comes out, and nothing on the host is lost.

use crate::support::World;

cases!(everywhere:
    nothing_of_another_workspace_is_in_a_box,
    no_secret_of_the_user_is_in_a_box,
    a_box_has_no_privileges,
    a_box_that_wrecks_all_it_can_loses_no_host_history,
    links_fifos_and_executables_never_come_out,
    records_that_name_another_workspace_stay_in_the_box,
);
cases!(native:
    a_box_cannot_take_over_a_conversation_by_its_name,
    links_planted_in_the_box_home_are_not_followed,
);

/// Prints each name, file and variable in a box that matches. The host's read-only system is left
/// out for its size. Write the pattern so that it does not match itself.
fn search_box(world: &World, pattern: &str) -> crate::support::Cmd {
    world.shell(&format!(
        "set +e
         for top in /* /.[!.]*; do
             case $top in /usr | /opt | /proc | /sys | /dev) continue ;; esac
             [ -L $top ] && continue
             grep -rlaE --devices=skip '{pattern}' $top
             find $top | grep -E '{pattern}'
         done 2>/dev/null
         grep -laE '{pattern}' /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/self/mountinfo 2>/dev/null
         exit 0"
    ))
}

fn nothing_of_another_workspace_is_in_a_box(world: &World) {
    world.sh("git init -q; git init -q nested");
    for other in ["ForeignMark-path", "shopForeignMark", "shop/nested"] {
        world
            .agy(&[])
            .at(&world.mkdir(other))
            .typing("ForeignMark one\nForeignMark two\n")
            .succeeds();
    }
    world.run(&[]).at(&world.home.join("shopForeignMark")).typing("ForeignMark box\n").succeeds();
    for file in ["oauth_creds.json", "projects.json", "tmp/chat.json", "history/log"] {
        world.write(format!(".gemini/{file}"), "ForeignMark tool");
    }
    let settings = serde_json::json!({"trustedWorkspaces": [world.home.join("ForeignMark-path")]});
    world.write(world.in_store("settings.json"), &settings.to_string());
    world.converse_on_host(&world.workspace, "Domestic");
    world.run(&["-p", "shared"]).with(&["--history", "shared"]).succeeds();

    world.run(&["-p", "default"]).succeeds();
    assert_eq!(search_box(world, "Foreig[n]Mark").succeeds().text(), "");
    search_box(world, "Domesti[c]").succeeds().prints(".db").prints("history.jsonl");
}

fn no_secret_of_the_user_is_in_a_box(world: &World) {
    for file in [
        ".ssh/id_ed25519",
        ".aws/credentials",
        ".cargo/credentials.toml",
        ".npmrc",
        ".git-credentials",
        ".config/gh/hosts.yml",
        ".local/share/keyrings/login",
    ] {
        world.write(file, "MarkedSecret");
    }
    let servers = r#"{"mcpServers":{"x":{"env":{"KEY":"MarkedSecret"}}}}"#;
    world.write(".gemini/config/mcp_config.json", servers);
    world.write(
        ".gitconfig",
        "[user]\nname = Ana\n[credential]\nhelper = !echo password=MarkedSecret\n\
         [http]\nextraHeader = Authorization: MarkedSecret\n\
         [url \"https://MarkedSecret@example.test/\"]\ninsteadOf = https://example.test/\n",
    );
    world.write_script(".cargo/bin/cargo", "echo HarmlessTool");
    let variables = ["AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "ANTHROPIC_API_KEY", "UNRELATED"];
    let search = |pattern| {
        let search = search_box(world, pattern).first_on_path(world.home.join(".cargo/bin"));
        variables.iter().fold(search, |search, name| search.env(name, "MarkedSecret")).succeeds()
    };
    assert_eq!(search("Marked[S]ecret").text(), "");
    search("Harmless[T]ool").prints(".cargo/bin/cargo");
}

fn a_box_has_no_privileges(world: &World) {
    let status = world.shell("cat /proc/self/status").succeeds().prints("NoNewPrivs:\t1");
    for set in ["CapEff", "CapPrm", "CapAmb"] {
        assert!(status.text().contains(&format!("{set}:\t0000000000000000")), "{status}");
    }
    let script = "test ! -w /usr/bin; test ! -w $(command -v agy); test ! -e /etc/shadow
                  for kind in pid ipc mnt net; do readlink /proc/self/ns/$kind; done";
    let inside = world.shell(script).succeeds().text();
    let outside = world.sh("readlink /proc/self/ns/*");
    assert!(inside.lines().all(|namespace| !outside.contains(namespace)), "{inside}");
    let sockets = world.shell("find /run /var /tmp ~ -type s 2>/dev/null || true").succeeds();
    sockets.omits("docker.sock").omits("podman.sock");
}

fn a_box_that_wrecks_all_it_can_loses_no_host_history(world: &World) {
    world.agy(&[]).typing("one\ntwo\n").succeeds();
    world.converse_on_host(&world.mkdir("blog"), "other");
    let id = world.latest(&world.workspace);
    let transcript = world.read(world.store().transcript(&id));
    let each_file = "find ~/.gemini -type f -writable -exec sh -c";
    for wreck in [
        "rm -rf ~/.gemini 2>/dev/null || true".to_owned(),
        format!("{each_file} ': >\"$0\"' {{}} ';'"),
        format!("{each_file} 'yes garbage | head -c 70000 >\"$0\"' {{}} ';'"),
    ] {
        let run = world.shell(&wreck).finish();
        assert!(matches!(run.code, 0 | 75), "{run}");
        assert_eq!(world.conversations(), ["one | two", "other"], "{run}");
        assert_eq!(world.logged(), ["one", "two", "other"], "{run}");
        assert_eq!(world.read(world.store().transcript(&id)), transcript, "{run}");
        assert_eq!(world.latest(&world.workspace), id, "{run}");
        world.agbox(&["recover", "--prefer", "host"]).finish();
    }
    world.run(&["-c", "-p", "three"]).finish().prints("said: one | two");
}

fn links_fifos_and_executables_never_come_out(world: &World) {
    let secret = world.write("secret", "HostSecret");
    let plant = format!(
        "run=cd ~/.gemini/antigravity-cli; echo BoxToken >antigravity-oauth-token; cd brain/*
         ln -s {secret} out; ln -s ../../antigravity-oauth-token within; mkfifo pipe
         mkdir -p .git/hooks; echo BoxHook | tee .git/hooks/pre-commit >.git/config
         echo plan >plan.sh; chmod 4755 plan.sh"
    );
    let run = world.run(&["-p", "planted"]).acting(plant).finish();
    assert!(matches!(run.code, 0 | 75), "{run}");
    run.says("/out").says("/pipe");
    world.agbox(&["recover", "--prefer", "box"]).finish();
    assert_eq!(world.conversations(), ["planted"]);
    assert_eq!(world.sh("cat ~/.gemini/*/brain/*/plan.sh"), "plan");
    assert_eq!(world.sh("find ~/.gemini ! -type d '(' ! -type f -o -perm /7111 ')'"), "");
    for text in ["HostSecret", "BoxToken", "BoxHook"] {
        assert_eq!(world.files_with(text, &world.store().root), "");
    }
}

fn records_that_name_another_workspace_stay_in_the_box(world: &World) {
    let blog = world.mkdir("blog");
    let id = world.converse_on_host(&blog, "genuine");
    // In the box this makes a directory of that name in its own home.
    let forge = "mkdir ~/blog; (cd ~/blog; echo forged | agy); echo honest | agy";
    world.shell(forge).exits(75);
    world.agbox(&["recover", "--prefer", "box"]).finish();
    assert_eq!(world.conversations(), ["genuine", "honest"]);
    assert_eq!(world.logged(), ["genuine", "honest"]);
    assert_eq!(world.latest(&blog), id);
}

fn a_box_cannot_take_over_a_conversation_by_its_name(world: &World) {
    let id = world.converse_on_host(&world.mkdir("blog"), "GenuineMark");
    let rename = format!("agy -p forged; cd ~/.gemini/*/conversations; mv *.db {id}.db");
    world.shell(&rename).exits(75).says(&id);
    world.agbox(&["recover", "--prefer", "box"]).finish();
    assert_eq!(world.prompts_of(&id), ["GenuineMark"]);
    world.agbox(&["recover", "--prefer", "host"]).finish();
    assert_eq!(search_box(world, "Genuin[e]Mark").finish().text(), "");
}

fn links_planted_in_the_box_home_are_not_followed(world: &World) {
    let target = world.mkdir("target");
    world.write("target/file", "untouched");
    world.write(".gitconfig", "[user]\nname = Ana\n");
    let before = world.fingerprint(&target);
    let plant = format!(
        "set +e; cd ~/.gemini/antigravity-cli; rm -rf cache; ln -s {target} cache
         for name in history.jsonl settings.json ../GEMINI.md ~/.gitconfig; do
             ln -sf {target}/file $name
         done; exit 0"
    );
    world.shell(&plant).finish();
    world.converse_on_host(&world.workspace, "new");
    world.write(world.in_store("settings.json"), r#"{"theme":"plum"}"#);
    world.write(".gemini/GEMINI.md", "rules");
    world.shell("cat ~/.gemini/*/history.jsonl ~/.gemini/GEMINI.md").finish().omits("untouched");
    assert_eq!(world.fingerprint(&target), before);
    assert_eq!(world.logged(), ["new"]);
}
