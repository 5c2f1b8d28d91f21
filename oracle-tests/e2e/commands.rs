//! The commands around `run`: manifests, config, doctor, help and the demo.

use crate::support::World;

cases!(each_engine: doctor_passes_on_a_sound_machine_and_names_each_fix);
cases!(native:
    the_built_in_manifests_are_listed_and_sound,
    an_argument_that_moves_the_history_is_refused,
    a_bad_manifest_is_an_error_with_file_and_line,
    a_bad_config_is_an_error_with_file_and_line,
    flags_beat_variables_which_beat_the_config,
    usage_errors_exit_2_and_help_has_examples,
    no_color_is_honoured_on_a_terminal,
);

fn doctor_passes_on_a_sound_machine_and_names_each_fix(world: &World) {
    world.converse_on_host(&world.workspace, "x");
    world.write(world.in_store("antigravity-oauth-token"), "HostToken");
    let doctor = || world.agbox(&["doctor"]).env("PATH", world.root.join("bin"));
    doctor().succeeds().prints(world.setup.engine.name()).omits("HostToken");
    doctor().with(&["--json"]).succeeds().json();
    world.write(".config/agbox/manifests/broken.toml", "nonsense");
    doctor().exits(1).prints("broken.toml");
}

fn an_argument_that_moves_the_history_is_refused(world: &World) {
    for flag in [&["--profile", "work"][..], &["--profile=work"]] {
        let run = world.agbox(&["run", "omp", "--engine", "native", "--"]).passing(flag);
        run.exits(125).says("set OMP_PROFILE instead");
    }
}

fn the_built_in_manifests_are_listed_and_sound(world: &World) {
    let list = world.agbox(&["manifest", "list"]).succeeds();
    list.prints("antigravity").prints("claude").prints("omp").prints("codex");
    world.agbox(&["manifest", "check"]).succeeds();
    world.agbox(&["manifest", "show", "agy"]).succeeds().prints("history.jsonl");
}

fn a_bad_manifest_is_an_error_with_file_and_line(world: &World) {
    let shown = world.agbox(&["manifest", "show", "antigravity"]).succeeds().text();
    world.write(".config/agbox/manifests/antigravity.toml", &format!("\nsurprise = 1\n{shown}"));
    world.agbox(&["manifest", "check"]).exits(1).says("antigravity.toml:2").says("surprise");
    world.run(&["-p", "x"]).exits(125).says("antigravity.toml:2");
}

fn a_bad_config_is_an_error_with_file_and_line(world: &World) {
    world.configure("\u{feff}network = \"none\"\r\n\r\nnetwrok = \"open\"");
    world.run(&["-p", "x"]).exits(125).says("config.toml:3").says("netwrok");
}

fn flags_beat_variables_which_beat_the_config(world: &World) {
    world.converse_on_host(&world.mkdir("blog"), "Foreign");
    let titles = || world.shell("cat ~/.gemini/*/annotations/* 2>/dev/null || true");
    world.configure("history = \"shared\"\n");
    titles().succeeds().prints("Foreign");
    let overridden = titles().env("AGBOX_HISTORY", "workspace");
    overridden.clone().succeeds().omits("Foreign");
    overridden.with(&["--history", "shared"]).succeeds().prints("Foreign");
}

fn usage_errors_exit_2_and_help_has_examples(world: &World) {
    world.agbox(&["run", "--history", "some"]).exits(2);
    world.agbox(&["--help"]).succeeds().prints("Examples");
    world.agbox(&["completions", "bash"]).succeeds().prints("--engine");
}

fn no_color_is_honoured_on_a_terminal(world: &World) {
    let screen = |no_color| {
        let mut terminal = crate::support::Terminal::start(
            world.run(&[]).at(&world.home).env("NO_COLOR", no_color),
        );
        terminal.exits(125);
        terminal.screen()
    };
    assert!(screen("").contains('\x1b'));
    assert!(!screen("1").contains('\x1b'));
}
