//! Google's own conversation writer, behind `real_agy.py`, resumes what a box wrote.

use agbox::oracle::mock::Mock;

use crate::support::{Cmd, World, real_harness};

cases!(each_engine_offline:
    the_host_resumes_what_the_real_writer_began_in_a_box,
    the_real_writer_keeps_every_turn_across_a_killed_box,
);

pub struct Writer<'a> {
    world: &'a World,
    bin: String,
    mock: Mock,
}

impl<'a> Writer<'a> {
    pub fn find(world: &'a World) -> Option<Self> {
        Some(Self { world, bin: real_harness("antigravity/bin")?, mock: Mock::start().unwrap() })
    }

    pub fn on_host(&self, arguments: &[&str]) -> Cmd {
        let command = self.world.agy(arguments).first_on_path(&self.bin);
        command.env("MOCK_MODEL_URL", format!("{}/v1", self.mock.url()))
    }

    fn in_box(&self, arguments: &[&str]) -> Cmd {
        let allow = format!("localhost:{}", self.mock.port());
        let url = format!("MOCK_MODEL_URL={}/v1", self.mock.url());
        self.world.run(arguments).first_on_path(&self.bin).with(&["--allow", &allow, "--env", &url])
    }
}

fn the_host_resumes_what_the_real_writer_began_in_a_box(world: &World) {
    let Some(writer) = Writer::find(world) else { return };
    let dir = world.mkdir("my proj#1%é&+");
    let run = writer.in_box(&["-p", "InBox", "--output-format", "json"]).at(&dir).succeeds();
    let reply = run.says("1 conversation").says("verified").omits("warning").json();
    let id = reply["conversation_id"].as_str().unwrap();
    writer.on_host(&["--conversation", id, "-p", "OnHost"]).at(&dir).succeeds();
    assert!(writer.mock.saw_together(&["InBox", "OnHost"]));
}

fn the_real_writer_keeps_every_turn_across_a_killed_box(world: &World) {
    let Some(writer) = Writer::find(world) else { return };
    let turns = ["TurnOne", "TurnTwo", "TurnThree", "TurnFour"];
    let reply = writer.on_host(&["-p", turns[0], "--output-format", "json"]).succeeds().json();
    let id = reply["conversation_id"].as_str().unwrap();
    let resume = |turn: usize| ["--conversation", id, "-p", turns[turn]];
    writer.in_box(&resume(1)).passing(&["--kill"]).exits(137).says("verified");
    assert!(writer.mock.saw_together(&turns[..2]));
    writer.on_host(&resume(2)).succeeds();
    assert!(writer.mock.saw_together(&turns[..3]));
    writer.in_box(&resume(3)).succeeds().says("verified");
    assert!(writer.mock.saw_together(&turns));
    assert_eq!(world.prompts_of(id), turns);
}
