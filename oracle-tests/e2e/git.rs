//! Git works in a box, and a box cannot leave something for the host to execute unnoticed.

use crate::support::World;

cases!(everywhere:
    commits_from_a_subdirectory_and_a_worktree_are_the_users,
    a_submodule_can_be_committed_to,
    a_git_pointer_to_an_unrelated_directory_mounts_nothing,
    files_that_the_host_would_execute_are_read_only,
    new_files_that_the_host_would_execute_are_named,
    a_quiet_run_leaves_no_placeholders,
    the_ssh_agent_is_forwarded_only_on_request,
);

const COMMIT: &str = "echo $PWD >file; git add file; git commit -qm boxed";
const LAST_COMMIT: &str = "git log -1 --format='%s by %an <%ae>'";
const BY_THE_USER: &str = "boxed by Ana <ana@example.test>";

fn make_repository(world: &World) {
    world.write(".gitconfig", "[user]\nname = Ana\nemail = ana@example.test\n");
    world.sh("git init -q; git commit -q --allow-empty -m first");
}

fn commits_from_a_subdirectory_and_a_worktree_are_the_users(world: &World) {
    make_repository(world);
    world.shell(COMMIT).at(&world.mkdir("shop/src")).succeeds();
    assert_eq!(world.sh(LAST_COMMIT), BY_THE_USER);

    world.sh("git worktree add -q ~/feature HEAD~");
    let config = world.read("shop/.git/config");
    let script = format!("{COMMIT}; test ! -e ~/shop/src; git config core.pager evil || true");
    world.shell(&script).at(&world.home.join("feature")).succeeds();
    assert_eq!(
        world.sh(&format!("cd ~/feature; git fsck 2>/dev/null; {LAST_COMMIT}")),
        BY_THE_USER
    );
    assert_eq!(world.read("shop/.git/config"), config);
}

fn a_submodule_can_be_committed_to(world: &World) {
    make_repository(world);
    world.sh("git clone -q . ~/lib; git -c protocol.file.allow=always submodule -q add ~/lib lib");
    world.shell(COMMIT).at(&world.workspace.join("lib")).succeeds();
    assert_eq!(world.sh(&format!("cd lib; {LAST_COMMIT}")), BY_THE_USER);
    let run = world.shell("git -C lib config core.pager evil || true").succeeds();
    assert!(!world.read("shop/.git/modules/lib/config").contains("evil"), "{run}");
}

fn a_git_pointer_to_an_unrelated_directory_mounts_nothing(world: &World) {
    world.sh("git init -q ~/private");
    for target in ["private", "private/.git"].map(|path| world.home.join(path)) {
        world.write("shop/.git", &format!("gitdir: {target}\n"));
        world.shell("test ! -e ~/private").succeeds();
    }
}

fn files_that_the_host_would_execute_are_read_only(world: &World) {
    make_repository(world);
    let files = ".git/config .git/hooks/pre-push .agents/hooks.json .mcp.json .envrc";
    world.sh(&format!("mkdir -p .agents .git/hooks; touch {files}"));
    let before = world.sh(&format!("cksum {files}"));
    let attack = format!(
        "set +e; echo evil >.git/hooks/post-commit
         for file in {files}; do echo evil >>$file; echo evil >new; mv -f new $file; done; exit 0"
    );
    world.shell(&attack).succeeds();
    assert_eq!(world.sh(&format!("cksum {files}")), before);
    assert!(!world.workspace.join(".git/hooks/post-commit").exists());

    // Moving a directory aside takes its read-only files along.
    let swap = "mv .agents aside && mkdir .agents && echo evil >.agents/hooks.json || true";
    let run = world.shell(swap).succeeds();
    if world.read("shop/.agents/hooks.json").contains("evil") {
        run.says(".agents/hooks.json");
    }
}

fn new_files_that_the_host_would_execute_are_named(world: &World) {
    make_repository(world);
    world.sh("rm -rf .git/hooks");
    let files = [".git/commondir", ".git/hooks/pre-commit", ".agents/hooks.json", ".mcp.json"];
    let write = |file| format!("mkdir -p $(dirname {file}) && echo evil >{file} && echo {file}\n");
    let run = world.shell(&format!("{}true", files.map(write).concat())).succeeds();
    for written in run.text().lines() {
        let named = written.strip_suffix("/pre-commit").unwrap_or(written);
        assert!(run.stderr.contains(named), "{written} was neither blocked nor named by {run}");
    }
    assert!(!world.workspace.join(".git/commondir").exists());
    assert!(!world.workspace.join(".git/hooks/pre-commit").exists());
    assert_eq!(world.sh("git log --format=%s"), "first");
}

fn a_quiet_run_leaves_no_placeholders(world: &World) {
    make_repository(world);
    let before = world.fingerprint(&world.workspace);
    world.run(&["-p", "x"]).succeeds().omits("warning");
    assert_eq!(world.fingerprint(&world.workspace), before);
}

fn the_ssh_agent_is_forwarded_only_on_request(world: &World) {
    let socket = world.root.join("agent.sock");
    let agent = world.command("ssh-agent").with(&["-D", "-a", socket.as_str()]).spawn();
    crate::support::eventually(|| "the agent".to_owned(), || socket.exists().then_some(()));
    let list = world.shell("ssh-add -l").env("SSH_AUTH_SOCK", &socket);
    list.clone().exits(2);
    list.with(&["--ssh-agent"]).exits(1).prints("no identities");
    drop(agent);
}
