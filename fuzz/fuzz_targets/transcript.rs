//! Any bytes, as a transcript and a title of every built-in harness, give a conversation.
#![no_main]

use agbox::history::{Archive, Transcript, markdown};
use agbox::ui::Ui;
use agbox_fuzz::{Home, write};

const FILES: [&str; 6] = [
    ".gemini/antigravity-cli/conversations/ID.pb",
    ".gemini/antigravity-cli/annotations/ID.pbtxt",
    ".gemini/antigravity-cli/brain/ID/.system_generated/logs/transcript_full.jsonl",
    ".claude/projects/-a/ID.jsonl",
    ".omp/agent/sessions/-a/time_ID.jsonl",
    ".codex/sessions/2027/01/02/rollout-time-ID.jsonl",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let home = Home::default();
    for file in FILES {
        write(
            &home.env.user.home.join(file.replace("ID", "01a2d753-e018-749f-8417-578668148abf")),
            data,
        );
    }
    let archive = Archive::open(&home.env, None, Ui::default()).unwrap();
    assert_eq!(archive.conversations().count(), 4);
    for conversation in archive.conversations() {
        let transcript = Transcript::read(conversation);
        assert!(!transcript.title.contains('\n'));
        assert!(markdown::conversation(conversation, &transcript).starts_with('#'));
    }
});
