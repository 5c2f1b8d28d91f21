//! Boxes whose root is an image, and `agbox build`, which makes one.

use crate::support::World;

cases!(containers:
    the_harness_of_an_image_shares_history_with_the_host,
    a_built_image_has_the_harness_from_the_recipe,
);
cases!(native: the_native_engine_refuses_an_image);

/// Made from `Dockerfile.test` by `oracle-tests/run.sh`.
const IMAGE: &str = "localhost/agbox-test:latest";

/// Also keeps agbox from trying to pull it.
fn has_image(world: &World) -> bool {
    let (socket, url) =
        (world.setup.engine.socket().unwrap(), format!("http://engine/images/{IMAGE}/json"));
    let found =
        world.command("curl").with(&["-sf", "--unix-socket", &socket, &url]).finish().code == 0;
    if !found {
        crate::support::cannot_run(&format!("the engine has no {IMAGE}"));
    }
    found
}

fn the_harness_of_an_image_shares_history_with_the_host(world: &World) {
    if !has_image(world) {
        return;
    }
    world.converse_on_host(&world.workspace, "on host");
    std::fs::remove_file(world.root.join("bin/agy")).unwrap();
    let run = world.run(&["-c"]).with(&["--image", IMAGE]).typing("in image\n");
    let run = run.acting("run=test ! -e /usr/bin/git && id -u").succeeds();
    run.prints(&format!("\n{}", world.uid)).says("verified");
    assert_eq!(world.conversations(), ["on host | in image"]);
}

fn a_built_image_has_the_harness_from_the_recipe(world: &World) {
    if !has_image(world) {
        return;
    }
    let recipe = "cp /usr/local/bin/agy /usr/local/bin/built-agy";
    world.edit_manifest(|manifest| {
        manifest["program"]["install"] = recipe.into();
        manifest["program"]["command"] = "built-agy".into();
    });
    let name = format!("localhost/agbox-test-built:{}", world.setup.engine.name());
    world.boxed("build").with(&["--base", IMAGE, "--tag", &name]).succeeds();
    world.run(&["-p", "built"]).with(&["--image", &name]).succeeds().says("verified");
    assert_eq!(world.conversations(), ["built"]);
}

fn the_native_engine_refuses_an_image(world: &World) {
    world.run(&[]).with(&["--image", IMAGE]).exits(125).says("image").says("hint: ");
}
