//! A box has the host's paths, names and ownership, however awkward.

use camino::Utf8Path;

use crate::support::World;

cases!(everywhere_and_shared:
    a_first_run_leaves_private_files_that_belong_to_the_user,
    awkward_directory_names_keep_their_exact_key,
    projects_with_one_base_name_get_distinct_boxes,
    symlinks_keep_the_key_of_the_bare_harness_and_survive,
);
cases!(everywhere: the_box_has_the_identity_of_the_user);

fn a_first_run_leaves_private_files_that_belong_to_the_user(world: &World) {
    world.run(&[]).typing("hello\n").acting("run=touch made").succeeds();
    assert!(world.workspace.join("made").exists());
    let World { uid, gid, .. } = world;
    assert_eq!(world.sh(&format!("find ~ ! -uid {uid} -o ! -gid {gid}")), "");
    assert_eq!(world.sh("find ~/.gemini -perm /077"), "");
    assert_eq!(world.sh("find ~/.local/state/agbox -prune -perm /077"), "");
    assert_eq!(world.sh("ls -A \"$TMPDIR\""), "");
}

fn awkward_directory_names_keep_their_exact_key(world: &World) {
    for name in ["a b", "a,b", "a:b", "a\"b", ".dot", "é日本", "R&D <x>", "50%41+#?'$x\\"] {
        let dir = world.mkdir(name);
        world.converse_on_host(&dir, "on host");
        let run = world.run(&["-c"]).at(&dir).typing("in box\n").acting("run=pwd; pwd -P");
        run.succeeds().prints(&format!("{dir}\n{dir}")).says("verified");
        assert_eq!(world.prompts_of(&world.latest(&dir)), ["on host", "in box"], "{name}");
        assert_eq!(world.log_lines().last().unwrap()["workspace"], dir.as_str());
    }
}

fn projects_with_one_base_name_get_distinct_boxes(world: &World) {
    let (first, second) = (world.mkdir("a/app"), world.mkdir("b/app"));
    world.run(&["-p", "first"]).at(&first).acting("run=touch ~/mark").succeeds();
    let run = world.run(&["-c", "-p", "second"]).at(&second).acting("run=test ! -e ~/mark");
    run.succeeds().prints("is new");
    world.shell("test -e ~/mark").at(&first).succeeds();
    assert_eq!(world.conversations(), ["first", "second"]);
}

fn symlinks_keep_the_key_of_the_bare_harness_and_survive(world: &World) {
    world.sh(
        "cd ~/..; ln -s home linked-home; mkdir -p disk/project dotfiles home/.gemini/antigravity-cli
         echo '{\"theme\":\"plum\"}' >dotfiles/settings.json; touch dotfiles/history.jsonl
         ln -s \"$PWD/disk/project\" home/project; ln -s \"$PWD\"/dotfiles/* home/.gemini/antigravity-cli",
    );
    let home = world.root.join("linked-home");
    let dir = home.join("project");
    world.agy(&[]).env("HOME", &home).at(&dir).typing("on host\n").succeeds();
    let run = world.run(&["-c"]).env("HOME", &home).at(&dir).typing("in box\n");
    let run = run.acting("run=echo $HOME $PWD; touch made; cat ~/.gemini/*/settings.json");
    run.succeeds().prints(&format!("{home} {dir}\n")).prints("plum");
    assert!(world.root.join("disk/project/made").exists());
    assert_eq!(world.prompts_of(&world.latest(&dir)), ["on host", "in box"]);
    assert_eq!(world.logged(), ["on host", "in box"]);
    assert!(world.log_lines().iter().all(|line| line["workspace"] == dir.as_str()));
    let links = [home, dir, world.in_store("settings.json"), world.store().prompt_log()];
    assert!(links.iter().all(|link| Utf8Path::is_symlink(link)));
}

fn the_box_has_the_identity_of_the_user(world: &World) {
    let World { uid, gid, home, .. } = world;
    let name = world.sh("id -un 2>/dev/null | grep -v '^[0-9]' || echo $USER");
    let dir = world.mkdir("shop/src/deep");
    world.sh("git init -q");
    let shown = world.shell("echo $(id -u) $(id -g) $(id -un) $USER $HOME $PWD; ls -A ../..");
    let expected = format!("{uid} {gid} {name} {name} {home} {dir}\n.git\nsrc");
    assert_eq!(shown.at(&dir).succeeds().text(), expected);
}
