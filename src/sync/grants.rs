//! Keeps the permissions that a box ran with from following its conversation to the host.
//!
//! Some harnesses record them in the transcript and take them up again on resume. The value that
//! marks such a record is put in capitals, which the harness does not know and skips. That is done
//! in the box's own file and changes no length, so both sides stay equal and offsets stay true.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use cap_std::fs::OpenOptions;

use super::Syncer;
use crate::files::{Lines, found, without_bom};
use crate::manifest::Part;
use crate::store::UnitFiles;
use crate::store::fields::{Object, json_text};

impl Syncer<'_> {
    pub(super) fn disarm_grants(&self, in_box: &UnitFiles) -> Result<()> {
        for (path, file) in &in_box.files {
            let part = &self.parts()[file.part];
            if part.grants.is_empty() {
                continue;
            }
            let disarm_file = || {
                let boxed =
                    self.boxed.tree.open_with(path, OpenOptions::new().read(true).write(true))?;
                disarm(part, &boxed, found(self.host.tree.open(path))?.as_ref())
            };
            disarm_file().with_context(|| format!("cannot take the permissions out of {path}"))?;
        }
        Ok(())
    }
}

/// Leaves the lines that the host has too, and the file's time.
fn disarm(part: &Part, boxed: &File, on_host: Option<&File>) -> std::io::Result<()> {
    let modified = boxed.metadata()?.modified()?;
    let (mut lines, mut end) = (Lines::new(boxed), 0);
    while let Some(line) = lines.next_line()? {
        let start = std::mem::replace(&mut end, line.end);
        if grants_in(part, line.text).is_empty() {
            continue;
        }
        let read = |file: &File| {
            let mut bytes = vec![0; (end - start) as usize];
            file.read_exact_at(&mut bytes, start).map(|()| bytes)
        };
        let bytes = read(boxed)?;
        if on_host.is_some_and(|host| read(host).is_ok_and(|own| own == bytes)) {
            continue;
        }
        for name in grants_in(part, without_bom(&bytes).trim_ascii()) {
            let offset = name.as_ptr().addr() - bytes.as_ptr().addr();
            boxed.write_all_at(name.to_ascii_uppercase().as_bytes(), start + offset as u64)?;
            boxed.set_modified(modified)?;
        }
    }
    Ok(())
}

/// The values, as they are spelt in `line`, that mark the line as a grant.
fn grants_in<'a>(part: &Part, line: &'a [u8]) -> Vec<&'a str> {
    let Ok(object) = Object::parse(line) else { return Vec::new() };
    let marks = part.grants.iter().filter_map(|(field, wanted)| {
        let value = object.get(field)?;
        wanted.contains(&json_text(value)?.into_owned()).then_some(value.get())
    });
    marks.collect()
}
