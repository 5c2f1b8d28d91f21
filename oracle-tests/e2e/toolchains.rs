//! The user's compilers and runtimes work in a default box.

use camino::Utf8Path;

use crate::support::World;

cases!(each_engine: cargo_builds_with_the_toolchain_under_the_home);
cases!(native: a_box_may_use_every_processor_that_agbox_may);
cases!(everywhere: programs_of_the_system_and_the_home_run_and_caches_persist);

/// Gives the user the toolchain that built the tests, laid out as rustup does.
fn install_rust(world: &World) {
    let installed = Utf8Path::new(env!("CARGO")).parent().unwrap().parent().unwrap();
    let toolchain = world.mkdir(".rustup/toolchains/stable");
    let copy = |how: &str| {
        let mut copy = std::process::Command::new("cp");
        copy.arg(how).args([installed.join("bin"), installed.join("lib")]).arg(&toolchain);
        copy.output().unwrap().status.success()
    };
    assert!(copy("-Rl") || copy("-R"), "cannot copy {installed}");
    world.sh("mkdir -p ~/.cargo/bin; cd ~/.rustup/toolchains/stable/bin
              ln -s $PWD/cargo $PWD/rustc ~/.cargo/bin");
}

fn cargo_builds_with_the_toolchain_under_the_home(world: &World) {
    install_rust(world);
    let build = world.shell("cargo init -q --vcs none; cargo build --offline");
    build.first_on_path(world.home.join(".cargo/bin")).succeeds();
    assert_eq!(world.sh("target/debug/shop"), "Hello, world!");
}

fn programs_of_the_system_and_the_home_run_and_caches_persist(world: &World) {
    world.write("shop/index.js", "console.log(6 * 7)");
    world.write_script(".local/bin/mine", "echo mine");
    world.write_script(
        ".cargo/bin/cargo",
        "mkdir -p ~/.cargo/registry; echo hit >>~/.cargo/registry/c",
    );
    let run = |script: &str| {
        let path = format!("{0}/.local/bin:{0}/.cargo/bin", world.home);
        world.shell(script).first_on_path(path).succeeds().text()
    };
    let read_only = "test ! -w ~/.local/bin/mine -a ! -w ~/.cargo/bin";
    assert_eq!(run(&format!("node index.js; mine; cargo; {read_only}")), "42\nmine");
    assert_eq!(run("cargo; cat ~/.cargo/registry/c"), "hit\nhit");
    assert!(!world.home.join(".cargo/registry").exists());
}

fn a_box_may_use_every_processor_that_agbox_may(world: &World) {
    let allowed = "grep Cpus_allowed_list /proc/self/status";
    let on_host = world.sh(allowed);
    assert_eq!(world.shell(allowed).succeeds().text(), on_host);

    let first = on_host.split(|c: char| !c.is_ascii_digit()).find(|word| !word.is_empty()).unwrap();
    let confined = world.shell(allowed).prefixed(&["taskset", "--cpu-list", first]);
    assert_eq!(confined.succeeds().text(), format!("Cpus_allowed_list:\t{first}"));
}
