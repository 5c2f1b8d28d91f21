//! Prepares `manifests/*.toml` and `data/box.toml` for the binary to embed, so that a new harness
//! needs no code. They become JSON, which every launch reads several times faster.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=manifests");
    println!("cargo::rerun-if-changed=data");
    let out = env::var("OUT_DIR")?;
    let mut rows = Vec::new();
    for entry in fs::read_dir("manifests")? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        if let Some(name) = file.strip_suffix(".toml") {
            let (text, json) = read(&format!("manifests/{file}"))?;
            rows.push(format!("BuiltIn {{ name: {name:?}, text: {text:?}, json: {json:?} }}"));
        }
    }
    rows.sort();
    let table = format!("const BUILT_IN: &[BuiltIn] = &[{}];", rows.join(", "));
    fs::write(Path::new(&out).join("built_in_manifests.rs"), table)?;
    Ok(fs::write(Path::new(&out).join("box.json"), read("data/box.toml")?.1)?)
}

/// A TOML file as it is written, and as JSON.
fn read(path: &str) -> Result<(String, String), Box<dyn Error>> {
    let text = fs::read_to_string(path)?;
    let table: toml::Table = text.parse().map_err(|error| format!("{path}: {error}"))?;
    Ok((text, serde_json::to_string(&table)?))
}
